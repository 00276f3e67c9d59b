//! `coppice doctor`. It changes nothing.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Result;
use coppice_assets::Assets;
use coppice_store::DataDir;
use coppice_vmm::{find_program, find_qemu, kvm_usable, version_of};
use serde::Serialize;

use super::settings::Settings;
use super::{choice, host_limits};

#[derive(clap::Args)]
pub struct Doctor {
    #[command(flatten)]
    settings: Settings,
    /// Print JSON, as when the output is not a terminal
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    /// Whether `coppice serve` would start.
    ready: bool,
    engine: Option<String>,
    engine_reason: String,
    block: Option<String>,
    block_reason: String,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    /// A node cannot run without it.
    required: bool,
    detail: String,
    advice: Option<&'static str>,
}

fn check(
    name: &'static str,
    required: bool,
    found: Result<String, String>,
    advice: &'static str,
) -> Check {
    let ok = found.is_ok();
    Check {
        name,
        ok,
        required,
        detail: found.unwrap_or_else(|why| why),
        advice: (!ok).then_some(advice),
    }
}

impl Doctor {
    /// Exits with 1 if a node could not start.
    pub fn run(self) -> Result<ExitCode> {
        let report = examine(&self.settings);
        let mut out = std::io::stdout();
        let text = if self.json || !out.is_terminal() {
            serde_json::to_string(&report)?
        } else {
            render(&report)
        };
        // A reader that has gone is no failure of the host.
        let _ = writeln!(out, "{text}");
        Ok(if report.ready { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn examine(settings: &Settings) -> Report {
    let folder = DataDir::assets(&settings.data_dir);
    let assets = folder.is_dir().then(|| Assets::open(&folder).ok()).flatten();
    let installed = assets.as_ref().is_some_and(|assets| assets.base_rootfs().is_ok());
    let firecracker =
        assets.and_then(|assets| assets.firecracker()).or_else(|| find_program("firecracker"));
    let firecracker = choice::firecracker_version(firecracker);

    let works = |usable: Result<(), String>| usable.map(|()| "works".to_owned());
    let has =
        |has: bool, yes: &str, no: &str| if has { Ok(yes.to_owned()) } else { Err(no.to_owned()) };
    let version = |path: std::path::PathBuf| version_of(&path).map_err(|error| error.to_string());
    let program = |name| has(find_program(name).is_some(), "on PATH", "not on PATH");
    let data_dir = settings.data_dir.display();
    let mut checks = vec![
        check(
            "root",
            true,
            has(rustix::process::geteuid().is_root(), "yes", "no"),
            "run it with sudo",
        ),
        check("Linux", true, kernel(), "upgrade to Linux 6.9 or later"),
        check(
            "setup",
            true,
            has(installed, &format!("done in {data_dir}"), &format!("not done in {data_dir}")),
            "run `coppice setup`",
        ),
        check(
            "cgroups",
            false,
            coppice_vmm::Cgroups::version().map(|it| format!("v{it}")).map_err(|it| it.to_string()),
            "mount the memory, cpu and pids controllers, or VMs have no limits",
        ),
        check(
            "KVM",
            false,
            works(kvm_usable()),
            "use bare metal, or a VM with nested virtualisation: emulation is many times slower",
        ),
        check(
            "Firecracker",
            false,
            firecracker.clone(),
            "run `coppice setup` where GitHub is in reach, or with --firecracker",
        ),
        check(
            "QEMU",
            false,
            find_qemu().and_then(version),
            "install qemu-system-x86 or qemu-system-arm, if there is no KVM",
        ),
        check(
            "ublk",
            false,
            works(choice::ublk_usable(&settings.data_dir, false)),
            "for faster disks, use a recent kernel with ublk_drv (Ubuntu: linux-modules-extra)",
        ),
        check("FUSE", true, works(coppice_blockd::fuse_usable()), "run `modprobe fuse`"),
        check(
            "tun",
            true,
            has(
                std::path::Path::new("/dev/net/tun").exists(),
                "present",
                "/dev/net/tun is missing",
            ),
            "run `modprobe tun`",
        ),
        check("nft", true, program("nft"), "install nftables"),
        check(
            "mmdebstrap",
            false,
            program("mmdebstrap"),
            "install mmdebstrap and debian-archive-keyring, which setup needs",
        ),
    ];
    let limits = host_limits::examine(&settings.data_dir).into_iter();
    checks.extend(limits.map(|(name, found, advice)| check(name, false, found, advice)));
    let (engine, engine_reason) = outcome(choice::engine(settings.engine, firecracker.map(drop)));
    let (block, block_reason) = outcome(choice::block(settings.block, &settings.data_dir, false));
    let ready = engine.is_some()
        && block.is_some()
        && checks.iter().all(|check| check.ok || !check.required);
    Report { ready, engine, engine_reason, block, block_reason, checks }
}

fn outcome(choice: Result<(impl ToString, String)>) -> (Option<String>, String) {
    choice.map_or_else(
        |error| (None, error.to_string()),
        |(chosen, why)| (Some(chosen.to_string()), why),
    )
}

/// The jail needs `close_range` with its flag for exec, from Linux 5.11.
fn kernel() -> Result<String, String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    if host_limits::version(&release)[..] >= [5, 11][..] {
        Ok(release)
    } else {
        Err(format!("{release} is too old"))
    }
}

fn render(report: &Report) -> String {
    let mut lines = Vec::new();
    for Check { name, ok, required, detail, advice } in &report.checks {
        let mark = match (ok, required) {
            (true, _) => "ok",
            (false, true) => "FAIL",
            (false, false) => "no",
        };
        lines.push(format!("{mark:5}{name:13}{detail}"));
        lines.extend(advice.map(|advice| format!("{:18}-> {advice}", "")));
    }
    let choice =
        |chosen: &Option<String>, why| format!("{} ({why})", chosen.as_deref().unwrap_or("none"));
    lines.push(format!("\nengine: {}", choice(&report.engine, &report.engine_reason)));
    lines.push(format!("disks:  {}", choice(&report.block, &report.block_reason)));
    lines.join("\n")
}
