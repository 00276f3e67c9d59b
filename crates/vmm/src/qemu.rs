//! QEMU in software emulation, driven through QMP.

use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use async_trait::async_trait;
use rustix::fs::OFlags;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::confinement::Needs;
use crate::engine::{Engine, Machine, Start, guest_mac, kernel_args};
use crate::launch::Launch;
use crate::memory::Mapping;
use crate::process::Process;
use crate::root::{API, CONSOLE, INITRAMFS, KERNEL, MEMORY, STATE};
use crate::{Baseline, INHERITED, arch, blocking};

const MIGRATION: &str = "migration.sock";

pub(crate) struct Qemu;

#[async_trait]
impl Engine for Qemu {
    fn needs(&self, launch: &Launch, start: Option<&Start>) -> io::Result<Needs> {
        let Launch { id, program, machine, .. } = launch;
        let start = start.ok_or(io::ErrorKind::Unsupported)?;
        let device = launch.network.open_tap()?;
        let (cpus, memory) = (machine.cpus, machine.memory_mib);
        let board = arch::QEMU_MACHINE;
        let cpu = launch.baseline.and_then(Baseline::qemu_cpu);
        let mut cpu = cpu.unwrap_or_else(|| arch::QEMU_CPU.to_owned());
        // No guest may run VMs of its own: it would reach much more of the emulator's code.
        cpu.extend(arch::VIRTUALISATION.iter().flat_map(|feature| [",", feature, "=off"]));
        let mac = guest_mac();
        // One thread for all vCPUs: in parallel emulation a guest that patches its own kernel
        // code panics.
        let mut line = format!(
            "-name {id} -nodefaults -no-user-config -display none -no-reboot \
             -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny \
             -accel tcg,thread=single,tb-size=128 -cpu {cpu} -smp {cpus} -m {memory} \
             -machine {board},suppress-vmdesc=on,memory-backend=ram \
             -object memory-backend-file,id=ram,size={memory}M,mem-path={MEMORY},share=off \
             -global migration.send-configuration=off -global virtio-mmio.force-legacy=off \
             -qmp unix:{API},server=on,wait=off -serial file:{CONSOLE} \
             -netdev tap,id=net,fd={INHERITED} \
             -device virtio-net-device,netdev=net,mac={mac},guest_announce=off"
        );
        // A ublk device would otherwise cache the shared layers once more.
        let mut disks = launch.disks.iter().map(|disk| disk.metadata());
        for name in machine.drive_names() {
            let kind = disks.next().transpose()?.map(|disk| disk.file_type());
            let direct = if kind.is_some_and(|kind| kind.is_block_device()) { "on" } else { "off" };
            line += &format!(
                " -drive id={name},file={name},format=raw,if=none,cache.direct={direct},\
                 file.locking=off,werror=report,discard=unmap -device virtio-blk-device,drive={name}"
            );
        }
        if machine.balloon {
            // No free page reporting: QEMU would try to punch holes in the shared memory file.
            line += " -device virtio-balloon-device,deflate-on-oom=on";
        }
        let mut args: Vec<_> = line.split(' ').map(Into::into).collect();
        match start {
            Start::Boot { .. } => {
                // Emulation does not speculate, so the guest's mitigations would only cost time.
                // Replacing the enums in tracepoints' formats with numbers takes an eighth of a boot.
                // A program at a new address is translated anew, which doubles a command's time.
                let quicker = "mitigations=off initcall_blacklist=trace_eval_init norandmaps";
                let append =
                    format!("{} {quicker} {}", kernel_args(start), arch::qemu_kernel_args());
                let boot = ["-kernel", KERNEL, "-initrd", INITRAMFS, "-append", &append];
                args.extend(boot.map(Into::into));
            }
            Start::Restore { .. } => {
                args.extend(["-incoming".into(), format!("unix:{MIGRATION}")]);
            }
        }
        // Its firmware and modules lie beside its `bin` folder.
        let prefix = program.ancestors().nth(2).filter(|prefix| prefix.parent().is_some());
        let devices = ["/dev/urandom", "/dev/null"].map(Path::new);
        let host_paths = devices.into_iter().chain(prefix).map(Into::into).collect();
        Ok(Needs { args, host_paths, memory_on_stdin: true, inherited: Some(device) })
    }

    async fn start(
        &self,
        process: &Process,
        _: &Machine,
        _: Option<Baseline>,
        start: &Start,
    ) -> io::Result<()> {
        let mut qmp = Qmp::open(process).await?;
        let Start::Restore { state, delta, .. } = start else { return Ok(()) };
        // Loading the devices reads their queues, so memory must be complete first.
        if let Some(delta) = delta.clone() {
            let mapping = Mapping::of(process)?;
            blocking(move || mapping.write(&delta, 0..0)).await?;
        }
        let mut incoming = process.root.connect(MIGRATION).await?;
        incoming.write_all(&crate::state::unpack(state)?).await?;
        drop(incoming);
        while qmp.next().await?["event"] != "RESUME" {}
        Ok(())
    }

    async fn announce(&self, process: &Process, drive: &str, bytes: u64) -> io::Result<()> {
        let arguments = json!({"device": drive, "size": bytes});
        Qmp::open(process).await?.run("block_resize", arguments).await.map(drop)
    }

    async fn balloon(&self, process: &Process, machine: &Machine, mib: u32) -> io::Result<()> {
        let left = machine.memory_bytes().saturating_sub(u64::from(mib) << 20);
        Qmp::open(process).await?.run("balloon", json!({"value": left})).await.map(drop)
    }

    async fn pause(&self, process: &Process) -> io::Result<()> {
        Qmp::open(process).await?.run("stop", json!({})).await.map(drop)
    }

    async fn resume(&self, process: &Process) -> io::Result<()> {
        Qmp::open(process).await?.run("cont", json!({})).await.map(drop)
    }

    async fn save(&self, process: &Process, machine: &Machine, file: &str) -> io::Result<()> {
        let (mapping, size) = (save_devices(process).await?, machine.memory_bytes());
        let dirty = process.root.file(file, OFlags::WRONLY | OFlags::CREATE)?;
        let copy = move |offset, pages: &[u8]| dirty.write_all_at(pages, offset);
        blocking(move || mapping.for_each_written(size, copy)).await
    }

    async fn save_in_place(
        &self,
        process: &Process,
        _: &Machine,
        _: &str,
    ) -> io::Result<Option<Mapping>> {
        save_devices(process).await.map(Some)
    }
}

/// Writes the device state, and finds the memory that belongs to it.
async fn save_devices(process: &Process) -> io::Result<Mapping> {
    // Despite its name this needs no Xen. It is the one command that leaves out memory.
    let arguments = json!({"filename": STATE, "live": false});
    Qmp::open(process).await?.run("xen-save-devices-state", arguments).await?;
    Mapping::of(process)
}

struct Qmp(BufReader<UnixStream>);

impl Qmp {
    async fn open(process: &Process) -> io::Result<Self> {
        let mut qmp = Self(BufReader::new(process.connect().await?));
        qmp.run("qmp_capabilities", json!({})).await?;
        Ok(qmp)
    }

    async fn run(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        let request = json!({"execute": command, "arguments": arguments, "id": command});
        self.0.write_all(request.to_string().as_bytes()).await?;
        loop {
            // Skips the greeting, events, and answers to a node that has since been killed.
            let mut message = self.next().await?;
            if message["id"] == command {
                return match message["error"]["desc"].as_str() {
                    Some(reason) => Err(io::Error::other(reason.to_owned())),
                    None => Ok(message["return"].take()),
                };
            }
        }
    }

    async fn next(&mut self) -> io::Result<Value> {
        let mut line = String::new();
        match (&mut self.0).take(64 << 10).read_line(&mut line).await? {
            0 => Err(io::Error::other("QEMU closed its control socket")),
            _ => Ok(serde_json::from_str(&line)?),
        }
    }
}
