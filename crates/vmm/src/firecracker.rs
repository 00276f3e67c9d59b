//! Firecracker, driven through its HTTP API.

use std::collections::HashMap;
use std::io;

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use rustix::fs::{AtFlags, FileType, OFlags};
use rustix::io::Errno;
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use serde_json::{Value, json};

use crate::baseline::firecracker_template;
use crate::confinement::Needs;
use crate::engine::{Engine, Machine, Start, guest_mac, kernel_args};
use crate::launch::Launch;
use crate::memory::Mapping;
use crate::process::Process;
use crate::root::{API, INITRAMFS, KERNEL, MEMORY, STATE};
use crate::{Baseline, arch, blocking};

pub(crate) struct Firecracker;

#[async_trait]
impl Engine for Firecracker {
    fn needs(&self, Launch { id, .. }: &Launch, _: Option<&Start>) -> io::Result<Needs> {
        let devices = ["/dev/kvm", "/dev/net/tun", "/dev/urandom"];
        Ok(Needs {
            args: ["--id", id, "--api-sock", API, "--level", "Error"].map(Into::into).into(),
            host_paths: devices.iter().chain(arch::FIRECRACKER_READS).map(Into::into).collect(),
            ..Needs::default()
        })
    }

    async fn start(
        &self,
        process: &Process,
        machine: &Machine,
        baseline: Option<Baseline>,
        start: &Start,
    ) -> io::Result<()> {
        match start {
            Start::Boot { .. } => {
                if cfg!(target_arch = "x86_64") {
                    let template = firecracker_template(baseline, arch::has_cpuid_leaf_7_1());
                    call(process, Method::PUT, "/cpu-config", template).await?;
                }
                boot(process, machine, &kernel_args(start)).await?;
                bypass_page_cache(process, machine.drive_names())
            }
            Start::Restore { state, delta, .. } => {
                process.root.write(STATE, &crate::state::unpack(state)?, 0o444)?;
                let load = json!({
                    "snapshot_path": STATE,
                    "mem_backend": {"backend_type": "File", "backend_path": MEMORY},
                    "track_dirty_pages": true,
                    "resume_vm": delta.is_none(),
                });
                call(process, Method::PUT, "/snapshot/load", load).await?;
                // Devices are live from here on, but nothing sends to a new tap device, and the
                // queues are not looked at before the resume.
                if let Some(delta) = delta.clone() {
                    let mapping = Mapping::of(process)?;
                    blocking(move || mapping.write(&delta, arch::FIRECRACKER_MEMORY)).await?;
                    self.resume(process).await?;
                }
                // The other drives are opened again when they are announced.
                bypass_page_cache(process, machine.drive_names().take(1))
            }
        }
    }

    async fn announce(&self, process: &Process, drive: &str, _: u64) -> io::Result<()> {
        let body = json!({"drive_id": drive, "path_on_host": drive});
        call(process, Method::PATCH, &format!("/drives/{drive}"), body).await?;
        bypass_page_cache(process, std::iter::once(drive.to_owned()))
    }

    async fn balloon(&self, process: &Process, _: &Machine, mib: u32) -> io::Result<()> {
        call(process, Method::PATCH, "/balloon", json!({"amount_mib": mib})).await
    }

    async fn pause(&self, process: &Process) -> io::Result<()> {
        call(process, Method::PATCH, "/vm", json!({"state": "Paused"})).await
    }

    async fn resume(&self, process: &Process) -> io::Result<()> {
        call(process, Method::PATCH, "/vm", json!({"state": "Resumed"})).await
    }

    async fn save(&self, process: &Process, _: &Machine, file: &str) -> io::Result<()> {
        let body = json!({"snapshot_type": "Diff", "snapshot_path": STATE, "mem_file_path": file});
        call(process, Method::PUT, "/snapshot/create", body).await
    }

    /// Firecracker has no request for the device state alone. But it writes that first, and touches
    /// neither memory nor its record of dirty pages if it then cannot open the file for them.
    async fn save_in_place(
        &self,
        process: &Process,
        machine: &Machine,
        file: &str,
    ) -> io::Result<Option<Mapping>> {
        // A VM that has booted has no memory file to tell where its memory is.
        let mapping = Mapping::of(process).ok();
        if let Some(mapping) = mapping
            .and_then(|it| it.with_freed_parts(machine.memory_bytes(), arch::FIRECRACKER_GAPS))
            && let Err(error) = self.save(process, machine, "/no-folder/memory").await
            && error.to_string().contains("perform open on the memory backing file")
            && process.root.file(STATE, OFlags::RDONLY).is_ok()
        {
            return Ok(Some(mapping));
        }
        self.save(process, machine, file).await.map(|()| None)
    }
}

async fn boot(process: &Process, machine: &Machine, args: &str) -> io::Result<()> {
    let put = async |path: &str, body| call(process, Method::PUT, path, body).await;
    let (cpus, memory) = (machine.cpus, machine.memory_mib);
    let config = json!({"vcpu_count": cpus, "mem_size_mib": memory, "track_dirty_pages": true});
    put("/machine-config", config).await?;
    let args = format!("{args} {}", arch::FIRECRACKER_KERNEL_ARGS);
    let source = json!({"kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": args});
    put("/boot-source", source).await?;
    for name in machine.drive_names() {
        // Only a write-back drive offers the guest a flush.
        let mut drive = json!({
            "drive_id": name, "path_on_host": name, "is_root_device": false,
            "is_read_only": false, "cache_type": "Writeback",
        });
        let (path, without_discard) = (format!("/drives/{name}"), drive.clone());
        drive["discard"] = true.into();
        match put(&path, drive).await {
            // Releases before 1.17 have no discard. `coppice setup` warns of those.
            Err(error) if error.to_string().contains("unknown field `discard`") => {
                put(&path, without_discard).await?;
            }
            added => added?,
        }
    }
    let mac = guest_mac();
    let card = json!({"iface_id": "eth0", "host_dev_name": coppice_net::TAP, "guest_mac": mac});
    put("/network-interfaces/eth0", card).await?;
    if machine.balloon {
        let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
        put("/balloon", balloon).await?;
    }
    put("/actions", json!({"action_type": "InstanceStart"})).await
}

/// Firecracker opens drives buffered, so every ublk device would cache the shared layers once
/// more, and a failed write would not reach the guest. It has no option for that, but the flag
/// belongs to the open file, which we can borrow.
fn bypass_page_cache(process: &Process, drives: impl Iterator<Item = String>) -> io::Result<()> {
    let mut buffered = HashMap::new();
    for name in drives {
        // Outside a jail the drives are links. Nothing is opened through them.
        let file = rustix::fs::statat(&*process.root, &name, AtFlags::empty())?;
        if FileType::from_raw_mode(file.st_mode) == FileType::BlockDevice {
            buffered.insert(file.st_rdev, name);
        }
    }
    let mut descriptors = std::fs::read_dir(process.proc_path("fd"))?;
    while let Some(missed) = buffered.values().next() {
        let not_open =
            || io::Error::other(format!("Firecracker has not opened the drive {missed}"));
        let number = descriptors.next().ok_or_else(not_open)??.file_name();
        let number = number.to_string_lossy().parse().map_err(io::Error::other)?;
        let fd = match pidfd_getfd(&*process.pidfd, number, PidfdGetfdFlags::empty()) {
            // It has been closed since the listing, as the connections to its API are.
            Err(Errno::BADF) => continue,
            fd => fd?,
        };
        let file = rustix::fs::fstat(&fd)?;
        if FileType::from_raw_mode(file.st_mode) == FileType::BlockDevice {
            rustix::fs::fcntl_setfl(&fd, rustix::fs::fcntl_getfl(&fd)? | OFlags::DIRECT)?;
            buffered.remove(&file.st_rdev);
        }
    }
    Ok(())
}

async fn call(process: &Process, method: Method, path: &str, body: Value) -> io::Result<()> {
    let stream = TokioIo::new(process.connect().await?);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(stream).await.map_err(io::Error::other)?;
    let request = Request::builder().method(method).uri(path);
    let request = request.body(Full::<Bytes>::from(body.to_string())).map_err(io::Error::other)?;
    let exchange = async move {
        let response = sender.send_request(request).await.map_err(io::Error::other)?;
        if response.status().is_success() {
            return Ok(());
        }
        let body = Limited::new(response.into_body(), 16 << 10).collect().await;
        let body: Value = serde_json::from_slice(&body.map_err(io::Error::other)?.to_bytes())?;
        Err(io::Error::other(body["fault_message"].as_str().unwrap_or("no reason").to_owned()))
    };
    tokio::join!(exchange, connection).0
}
