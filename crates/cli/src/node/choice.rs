//! Which engine and block back end to use, and why.

use anyhow::{Result, anyhow};
use coppice_blockd::Backend;
use coppice_vmm::EngineKind;
use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Block {
    Auto,
    Ublk,
    Fuse,
}

/// Why something cannot be used, if it cannot.
type Usable = Result<(), String>;

pub fn engine(asked: Option<Engine>, has_firecracker: bool) -> Result<(EngineKind, String)> {
    let installed = || has_firecracker.then_some(()).ok_or("Firecracker is not installed".into());
    let firecracker =
        (EngineKind::Firecracker, coppice_vmm::kvm_usable().and_then(|()| installed()));
    let qemu = (EngineKind::Qemu, coppice_vmm::find_qemu().map(drop));
    match asked.unwrap_or(Engine::Auto) {
        Engine::Auto => best(firecracker, qemu),
        Engine::Firecracker => only(firecracker),
        Engine::Qemu => only(qemu),
    }
}

pub fn block(asked: Option<Block>) -> Result<(Backend, String)> {
    // Guest memory is served through FUSE in either case.
    let fuse = (Backend::Fuse, coppice_blockd::fuse_usable());
    let ublk = || (Backend::Ublk, fuse.1.clone().and_then(|()| coppice_blockd::ublk_usable()));
    match asked.unwrap_or(Block::Auto) {
        Block::Auto => best(ublk(), fuse.clone()),
        Block::Ublk => only(ublk()),
        Block::Fuse => only(fuse),
    }
}

fn only<T: std::fmt::Display>((option, usable): (T, Usable)) -> Result<(T, String)> {
    usable.map_err(|why| anyhow!("cannot use {option}: {why}"))?;
    Ok((option, "it was asked for".to_owned()))
}

fn best<T: std::fmt::Display>(first: (T, Usable), fallback: (T, Usable)) -> Result<(T, String)> {
    match (first, fallback) {
        ((first, Ok(())), _) => {
            Ok((first, "it is the faster one, and this host can run it".into()))
        }
        ((first, Err(why)), (fallback, Ok(()))) => {
            Ok((fallback, format!("{first} cannot be used: {why}")))
        }
        ((first, Err(why)), (fallback, Err(nor))) => {
            Err(anyhow!("cannot use {first} ({why}) or {fallback} ({nor}); see `coppice doctor`"))
        }
    }
}
