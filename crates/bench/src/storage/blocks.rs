//! The block path by itself, as `fio` on the host sees it. All data is in the page cache.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_blockd::{Backend, Blockd, Config};
use coppice_layers::{LayerDir, LayerId};
use tokio::process::Command;

use super::images::noise;
use super::servers::output;
use crate::report::median;
use crate::{Run, host};

const SIZE: u64 = 256 << 20;
/// The layers of a stack take turns at holding this much.
const STRIPE: u64 = 64 << 10;
const SECONDS: u32 = 2;
/// What fio does, in which size, and the measure's name for FUSE and for ublk.
const JOBS: [(&str, &str, [&str; 2]); 4] = [
    ("randread", "4k", ["FUSE, 4 KiB random reads", "ublk, 4 KiB random reads"]),
    ("read", "1m", ["FUSE, 1 MiB reads in order", "ublk, 1 MiB reads in order"]),
    ("randwrite", "4k", ["FUSE, 4 KiB random writes", "ublk, 4 KiB random writes"]),
    ("write", "1m", ["FUSE, 1 MiB writes in order", "ublk, 1 MiB writes in order"]),
];

/// MiB a second, one request at a time. `direct` keeps a device from caching by itself.
async fn fio(path: &Path, pattern: &str, size: &str, direct: bool) -> Result<f64> {
    // Where the host is a VM, memory that has long been free is slow to touch. So every sample
    // starts with as much just freed as it can fill, whatever ran before it.
    drop(std::hint::black_box(vec![1_u8; usize::try_from(2 * SIZE)?]));
    let line = format!(
        "--name=job --rw={pattern} --bs={size} --size={SIZE} --direct={} --ioengine=psync \
         --time_based --runtime={SECONDS} --invalidate=0 --fallocate=none --thread --output-format=json",
        u8::from(direct)
    );
    let file = format!("--filename={}", path.display());
    let words: Vec<_> = line.split(' ').chain([file.as_str()]).collect();
    let said = output("fio", &words.iter().map(|word| word as _).collect::<Vec<_>>()).await?;
    let report: serde_json::Value = serde_json::from_str(&said)?;
    let kib = report["jobs"][0][pattern.trim_start_matches("rand")]["bw"].as_f64();
    Ok(kib.context("fio gave no rate")? / 1024.0)
}

/// The same bytes as a plain file, as one layer, and as 32.
fn make_data(plain: &Path, dir: &LayerDir) -> Result<(Vec<LayerId>, Vec<LayerId>)> {
    let writer = || dir.writer(LayerId::random(), SIZE);
    let (mut file, mut one) = (File::create(plain)?, writer()?);
    let mut many = (0..32).map(|_| writer()).collect::<Result<Vec<_>, _>>()?;
    let (mut state, mut data) = (1, vec![0; usize::try_from(STRIPE)?]);
    for (offset, turn) in (0..SIZE).step_by(data.len()).zip((0..many.len()).cycle()) {
        noise(&mut state, 0xff, &mut data);
        file.write_all(&data)?;
        one.write(offset, &data)?;
        many[turn].write(offset, &data)?;
    }
    let many = many.into_iter().map(|layer| layer.finish()).collect::<Result<Vec<_>, _>>()?;
    Ok((one.finish()?, many.concat()))
}

/// qemu-storage-daemon's FUSE export of an empty qcow2 file on one that has the data.
struct Export {
    path: PathBuf,
    daemon: tokio::process::Child,
}

impl Export {
    async fn start(plain: &Path) -> Result<Self> {
        let [base, top, path] = ["base", "top", "export"].map(|name| plain.with_file_name(name));
        if !base.exists() {
            output("qemu-img", &[&"convert", &"-f", &"raw", &"-O", &"qcow2", &plain, &base])
                .await?;
        }
        output("qemu-img", &[&"create", &"-qf", &"qcow2", &"-F", &"qcow2", &"-b", &base, &top])
            .await?;
        File::create(&path)?;
        let disk =
            format!("driver=qcow2,node-name=d,file.driver=file,file.filename={}", top.display());
        let export =
            format!("type=fuse,id=e,node-name=d,writable=on,mountpoint={}", path.display());
        let mut command = Command::new("qemu-storage-daemon");
        let daemon =
            command.args(["--blockdev", &disk, "--export", &export]).kill_on_drop(true).spawn();
        let this = Self { daemon: daemon.context("cannot run qemu-storage-daemon")?, path };
        host::until("the export", || this.path.metadata().is_ok_and(|it| it.len() == SIZE)).await?;
        Ok(this)
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let _ = self.daemon.start_kill();
        let _ = rustix::mount::unmount(&self.path, rustix::mount::UnmountFlags::DETACH);
    }
}

impl Run<'_> {
    pub(crate) async fn blocks(&mut self) -> Result<()> {
        let folder = tempfile::tempdir_in(self.scratch)?;
        let (dir, plain) =
            (LayerDir::open(folder.path().join("layers"))?, folder.path().join("plain"));
        let (one, many) = make_data(&plain, &dir)?;
        let mut daemons = Vec::new();
        for backend in [Backend::Fuse, Backend::Ublk] {
            let (program, layers) = (self.node.config.program.clone(), dir.path().to_owned());
            let config =
                Config { program, dir: folder.path().join(backend.to_string()), layers, backend };
            if backend == Backend::Fuse || self.node.config.block == backend {
                daemons.push((backend, Blockd::start(config).await?));
            }
        }
        let measured = self.measure_blocks(&daemons, &plain, [&one, &many]).await;
        for (_, daemon) in daemons {
            daemon.shutdown().await;
        }
        measured
    }

    async fn measure_blocks(
        &mut self,
        daemons: &[(Backend, Blockd)],
        plain: &Path,
        [one, many]: [&[LayerId]; 2],
    ) -> Result<()> {
        let stacked = ["32 layers, 4 KiB random reads", "32 layers, 1 MiB reads in order"];
        for (index, (pattern, size, names)) in JOBS.into_iter().enumerate() {
            // Every sample of a disk starts with nothing written.
            let on_disk = async |(backend, daemon): &(Backend, Blockd), layers| {
                let disk = daemon.attach("bench", layers).await?;
                ensure!(disk.backend() == *backend, "no ublk device could be made");
                let rate = fio(disk.path(), pattern, size, true).await?;
                disk.detach().await?;
                anyhow::Ok(rate)
            };
            let [mut file, mut export, mut deep] = [const { Vec::new() }; 3];
            let mut ours = vec![Vec::new(); daemons.len()];
            for _ in 0..self.options.rounds.min(3) {
                rustix::fs::sync();
                file.push(fio(plain, pattern, size, false).await?);
                rustix::fs::sync();
                export.push(fio(&Export::start(plain).await?.path, pattern, size, true).await?);
                for (daemon, rates) in daemons.iter().zip(&mut ours) {
                    rustix::fs::sync();
                    rates.push(on_disk(daemon, one).await?);
                }
                if let Some(daemon) = daemons.last().filter(|_| index < stacked.len()) {
                    deep.push(on_disk(daemon, many).await?);
                }
            }
            let goal = (1.5 * median(&export)).min(0.8 * median(&file));
            self.report
                .add(names[0], "MiB/s", &ours[0])
                .against("qcow2's export", &export)
                .at_least(goal);
            if let Some(ublk) = ours.get(1) {
                let goal = goal.max(median(&ours[0]));
                self.report.add(names[1], "MiB/s", ublk).against("FUSE", &ours[0]).at_least(goal);
            }
            self.report.add("  a plain file", "MiB/s", &file);
            if let Some((name, flat)) = stacked.get(index).zip(ours.last()) {
                let measure = self.report.add(name, "MiB/s", &deep);
                measure.against("one layer", flat).at_least(0.9 * median(flat));
            }
        }
        Ok(())
    }
}
