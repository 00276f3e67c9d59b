//! Firecracker, driven through its HTTP API.

use std::io;
use std::os::unix::fs::FileTypeExt;

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use rustix::fs::OFlags;
use rustix::process::PidfdGetfdFlags;
use serde_json::{Value, json};

use crate::engine::{Engine, MAX_DRIVES, Machine, Start, guest_mac, kernel_args};
use crate::jail::Needs;
use crate::launch::Launch;
use crate::memory::Mapping;
use crate::process::Process;
use crate::root::{API, FULL, INITRAMFS, KERNEL, MEMORY, STATE};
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
                if let Some(baseline) = baseline {
                    let template = baseline.firecracker_template(arch::has_cpuid_leaf_7_1());
                    call(process, Method::PUT, "/cpu-config", template).await?;
                }
                boot(process, machine, &kernel_args(start)).await?;
                bypass_page_cache(process, machine.drive_names().count())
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
                bypass_page_cache(process, 1)
            }
        }
    }

    async fn announce(&self, process: &Process, drive: &str, _: u64) -> io::Result<()> {
        let body = json!({"drive_id": drive, "path_on_host": drive});
        call(process, Method::PATCH, &format!("/drives/{drive}"), body).await?;
        bypass_page_cache(process, 1 + usize::from(MAX_DRIVES))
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
        snapshot(process, "Diff", file).await
    }

    async fn save_full(&self, process: &Process) -> io::Result<()> {
        snapshot(process, "Full", FULL).await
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
        let drive = json!({
            "drive_id": name, "path_on_host": name, "is_root_device": false,
            "is_read_only": false, "cache_type": "Writeback",
        });
        put(&format!("/drives/{name}"), drive).await?;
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

async fn snapshot(process: &Process, kind: &str, memory: &str) -> io::Result<()> {
    let body = json!({"snapshot_type": kind, "snapshot_path": STATE, "mem_file_path": memory});
    call(process, Method::PUT, "/snapshot/create", body).await
}

/// Firecracker opens drives buffered, so every ublk device would cache the shared layers once
/// more, and a failed write would not reach the guest. It has no option for that, but the flag
/// belongs to the open file, which we can borrow.
fn bypass_page_cache(process: &Process, mut drives: usize) -> io::Result<()> {
    // Drives are among the first files that it opens.
    for number in 3..64 {
        let Ok(fd) =
            rustix::process::pidfd_getfd(&*process.pidfd, number, PidfdGetfdFlags::empty())
        else {
            continue;
        };
        let file = std::fs::File::from(fd);
        if file.metadata()?.file_type().is_block_device() {
            let flags = rustix::fs::fcntl_getfl(&file)? | OFlags::DIRECT;
            rustix::fs::fcntl_setfl(&file, flags)?;
            drives -= 1;
            if drives == 0 {
                break;
            }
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
