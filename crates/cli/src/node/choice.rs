//! Which engine and block back end to use, and why.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, anyhow, bail};
use coppice_blockd::Backend;
use coppice_vmm::EngineKind;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    Auto,
    Firecracker,
    Qemu,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Block {
    Auto,
    Ublk,
    Fuse,
}

/// Why something cannot be used, if it cannot.
type Usable = Result<(), String>;

/// The file of a data folder that says how the first ublk device went on this kernel.
const UBLK_TRIAL: &str = "ublk-trial";

/// Runs the binary, since one that is there may be cut short, or built for another machine.
pub fn firecracker_version(binary: Option<PathBuf>) -> Result<String, String> {
    let binary = binary.ok_or("Firecracker is not installed")?;
    let broken = |why: String| format!("{} is no working Firecracker: {why}", binary.display());
    let output = Command::new(&binary).arg("--version").output();
    let output = output.map_err(|error| broken(error.to_string()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let line = text.lines().next().unwrap_or_default();
    match line.strip_prefix("Firecracker v") {
        Some(version) if output.status.success() => Ok(version.to_owned()),
        _ => Err(broken(format!("--version printed `{line}` and ended with {}", output.status))),
    }
}

pub fn engine(asked: Engine, firecracker: Usable) -> Result<(EngineKind, String)> {
    let (kvm, qemu) = (coppice_vmm::kvm_usable(), coppice_vmm::find_qemu().map(drop));
    engine_among(asked, kvm, firecracker, qemu)
}

fn engine_among(
    asked: Engine,
    kvm: Usable,
    firecracker: Usable,
    qemu: Usable,
) -> Result<(EngineKind, String)> {
    if let (Engine::Auto, Ok(()), Err(why)) = (asked, &kvm, &firecracker) {
        bail!(
            "KVM works here, but {why}. Run `coppice setup` where GitHub is in reach, or with \
             --firecracker FILE. To emulate the CPU instead, which is many times slower and no \
             security boundary, pass --engine qemu"
        );
    }
    let firecracker = (EngineKind::Firecracker, kvm.and(firecracker));
    match asked {
        Engine::Auto => best(firecracker, (EngineKind::Qemu, qemu)),
        Engine::Firecracker => only(firecracker),
        Engine::Qemu => only((EngineKind::Qemu, qemu)),
    }
}

/// With `may_try`, a kernel that this data folder has not met is tried with one device.
pub fn ublk_usable(data_dir: &Path, may_try: bool) -> Usable {
    coppice_blockd::ublk_usable()?;
    coppice_blockd::ublk_trial(&data_dir.join(UBLK_TRIAL), may_try)
}

pub fn block(asked: Block, data_dir: &Path, may_try: bool) -> Result<(Backend, String)> {
    // Guest memory is served through FUSE in either case.
    let fuse = (Backend::Fuse, coppice_blockd::fuse_usable());
    let ublk = || (Backend::Ublk, fuse.1.clone().and_then(|()| ublk_usable(data_dir, may_try)));
    match asked {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_takes_qemu_only_where_kvm_does_not_work() {
        let choose = |asked, kvm, firecracker| match engine_among(asked, kvm, firecracker, Ok(())) {
            Ok((engine, _)) => engine.to_string(),
            Err(error) => error.to_string(),
        };
        let (no_kvm, missing) = (|| Err("no KVM".into()), || firecracker_version(None).map(drop));
        assert_eq!(choose(Engine::Auto, Ok(()), Ok(())), "firecracker");
        assert_eq!(choose(Engine::Auto, no_kvm(), missing()), "qemu");
        assert_eq!(choose(Engine::Qemu, Ok(()), missing()), "qemu");
        let refusal = choose(Engine::Auto, Ok(()), missing());
        assert!(refusal.starts_with("KVM works here, but Firecracker is not installed"));
    }

    #[test]
    fn another_program_is_no_firecracker() {
        for binary in ["/bin/true", "/bin/false", "/etc/passwd"] {
            let why = firecracker_version(Some(binary.into())).unwrap_err();
            assert!(why.starts_with(&format!("{binary} is no working Firecracker")), "{why}");
        }
    }
}
