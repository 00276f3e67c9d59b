//! The disk as a guest sees it, against the same guest on a raw file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_model::OPERATOR;
use coppice_protocol::api::{NewSnapshot, Sandbox};

use super::servers::output;
use crate::bare::{Bare, Captures};
use crate::report::{columns, median};
use crate::subject::{self, from_template};
use crate::{Run, sample};

const MOST_ROUNDS: u32 = 3;
/// The files that the workloads read. None of them stays in the guest's cache.
const PREPARE: &str = "chmod +x fio/* && tar -cf tree.tar -C /usr/lib python3.11 \
    && yes | head -c 64M >data && sync && dd if=tree.tar iflag=nocache count=0 status=none \
    && dd if=data iflag=nocache count=0 status=none";
/// The host's program, with its own loader and libraries.
const FIO: &str =
    "fio/ld-linux* --library-path fio fio/fio --name=job --minimal --runtime=3 --time_based";
/// Each job, and the field of fio's terse output that has its KiB a second.
const JOBS: [(&str, &str, usize); 5] = [
    ("in a guest: 4 KiB random reads", "--filename=data --rw=randread --bs=4k --direct=1", 6),
    ("in a guest: 1 MiB reads", "--filename=data --rw=read --bs=1M --direct=1", 6),
    ("in a guest: 4 KiB random writes", "--filename=data --rw=randwrite --bs=4k --direct=1", 47),
    ("in a guest: 1 MiB writes", "--filename=data --rw=write --bs=1M --direct=1", 47),
    (
        "in a guest: 4 KiB writes, each synced",
        "--filename=log --size=64M --rw=write --bs=4k --fsync=1",
        47,
    ),
];
const TASKS: [(&str, &str); 2] = [
    ("in a guest: unpacking a source tree", "tar -xf tree.tar && sync"),
    (
        "in a guest: pip install",
        "pip install -q --no-index --no-compile -t site /usr/share/python-wheels/setuptools* && sync",
    ),
];

/// The rate of each job in MiB a second, and of each task in runs a minute.
async fn rates(run: impl AsyncFn(&str) -> Result<String>) -> Result<[f64; 7]> {
    let mut rates = Vec::new();
    for (_, job, field) in JOBS {
        let said = sample(run(&format!("{FIO} {job}"))).await?.1;
        let kib: f64 = said.split(';').nth(field).context("fio said too little")?.parse()?;
        // It exits with 0 even if its job has crashed.
        ensure!(kib > 0.0, "fio moved no data with {job}");
        rates.push(kib / 1024.0);
    }
    for (_, task) in TASKS {
        rates.push(60e3 / sample(run(task)).await?.0);
    }
    Ok(rates[..].try_into()?)
}

impl Run<'_> {
    pub(crate) async fn guest_disk(&mut self) -> Result<()> {
        let source = self.coppice.create().await?;
        self.install_fio(&source).await?;
        self.coppice.run(&source, PREPARE).await?;
        let name = self
            .coppice
            .client
            .snapshot(&source.sandbox_id, &NewSnapshot::default())
            .await?
            .snapshot_id;
        let (_, snapshot) = self.node.library.templates.get(OPERATOR, &name).await?;
        let folder = tempfile::tempdir_in(self.scratch)?;
        let (bare, mut layered, mut raw) =
            (Bare::new(self.node, snapshot, folder.path())?, Vec::new(), Vec::new());
        for _ in 0..self.options.rounds.min(MOST_ROUNDS) {
            let sandbox = self.coppice.start(from_template(&name), "true").await?;
            let run = async |text: &str| {
                let command = subject::command(&sandbox.envd_access_token, text)?;
                subject::stdout(self.coppice.send(&sandbox, command).await?).await
            };
            layered.push(rates(run).await?);
            self.coppice.kill(&sandbox).await?;

            let vm = bare.used(Captures::InMemory).await?;
            raw.push(rates(async |text| vm.output(text).await).await?);
            vm.end().await;
            bare.reset_disk()?;
        }
        let jobs = JOBS.map(|(name, ..)| (name, "MiB/s"));
        let names = jobs.into_iter().chain(TASKS.map(|(name, _)| (name, "a minute")));
        for ((name, unit), (layered, raw)) in names.zip(columns(&layered).iter().zip(columns(&raw)))
        {
            self.report
                .add(name, unit, layered)
                .against("a raw file", &raw)
                .at_least(0.9 * median(&raw));
        }
        self.coppice.tidy().await
    }

    async fn install_fio(&self, sandbox: &Sandbox) -> Result<()> {
        let fio = coppice_vmm::find_program("fio").context("find fio")?;
        let listed = output("env", &[&"LD_TRACE_LOADED_OBJECTS=1", &fio]).await?;
        let libraries = listed.split_whitespace().filter(|word| word.starts_with('/'));
        for file in libraries.map(Path::new).chain([&*fio]) {
            let path = Path::new("fio").join(file.file_name().unwrap_or_default());
            self.coppice.write(sandbox, &path.to_string_lossy(), std::fs::read(file)?).await?;
        }
        Ok(())
    }
}
