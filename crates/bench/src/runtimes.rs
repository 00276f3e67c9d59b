//! Container runtimes, starting the root file system of `base` and running the same command.

use std::ffi::OsStr;

use anyhow::Result;
use serde_json::json;

use crate::programs::output;
use crate::{Run, sample};

/// They get no network and no cgroup, which flatters them.
const RUNTIMES: [(&str, &str, &[&str]); 2] = [
    ("crun", "crun, start to exit", &["--cgroup-manager=disabled"]),
    ("runsc", "runsc, start to exit", &["--ignore-cgroups", "--network=none"]),
];

impl Run<'_> {
    pub(crate) async fn runtimes(&mut self) -> Result<()> {
        let bundle = tempfile::tempdir_in(self.scratch)?;
        let (root, state) = (bundle.path().join("rootfs"), bundle.path().join("state"));
        std::fs::create_dir(&root)?;
        output("tar", &[&"-xf", &self.rootfs, &"-C", &root]).await?;
        let spec = json!({
            "ociVersion": "1.0.0",
            "root": {"path": "rootfs"},
            "process": {
                "args": ["/bin/bash", "-l", "-c", "true"],
                "cwd": "/home/user",
                "env": ["PATH=/usr/local/bin:/usr/bin:/bin", "HOME=/home/user"],
                "user": {"uid": 1000, "gid": 1000},
            },
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            ],
            "linux": {"namespaces": (["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({"type": kind})))},
        });
        std::fs::write(bundle.path().join("config.json"), spec.to_string())?;
        for (program, name, flags) in RUNTIMES {
            if coppice_vmm::find_program(program).is_none() {
                self.report.skip(format!("{program}, which is not installed"));
                continue;
            }
            let bundle = bundle.path();
            let mut args: Vec<&dyn AsRef<OsStr>> = flags.iter().map(|it| it as _).collect();
            args.extend([
                &"--root" as &dyn AsRef<OsStr>,
                &state,
                &"run",
                &"--bundle",
                &bundle,
                &"coppice-bench",
            ]);
            // The first run fills the page cache.
            if let Err(error) = output(program, &args).await {
                self.report.skip(format!("{program}, which does not run here: {error:.300}"));
                continue;
            }
            let mut times = Vec::new();
            for _ in 0..self.options.rounds {
                times.push(sample(output(program, &args)).await?.0);
            }
            self.report.add(name, "ms", &times);
        }
        Ok(())
    }
}
