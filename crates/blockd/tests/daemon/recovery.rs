use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use coppice_layers::LayerId;
use rustix::{fs::Advice, mount::UnmountFlags};

use crate::node::{BASE, Drive, Node, Outcome, eventually, on_both_backends, skip};

on_both_backends!(
    guests_under_load_notice_no_kill,
    losing_both_processes_starts_clean,
    losing_the_mount_ends_the_daemon,
    a_disk_whose_layer_is_gone_is_lost_alone,
);

/// Whether the kernel can hand out FUSE requests again.
fn can_resend() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    version >= vec![6, 9]
}

#[derive(Default)]
struct Load {
    stop: AtomicBool,
    writes: AtomicU64,
}

/// Writes, reads and flushes one mebibyte of a disk, and returns what that must hold.
fn guest(path: &Path, start: u64, load: &Load) -> io::Result<Vec<u8>> {
    let (drive, mut model) = (Drive::open(path)?, vec![0; 1 << 20]);
    let mut random = start;
    while !load.stop.load(SeqCst) {
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let [_, _, _, flush, byte, sectors, low, high] = random.to_le_bytes();
        let at = usize::from(u16::from_le_bytes([low, high]) % 1920) * 512;
        let (len, byte) = (usize::from(sectors % 64 + 1) * 512, byte.saturating_sub(32));
        assert!(drive.read(start + at as u64, 65536)? == model[at..][..65536]);
        drive.fill(start + at as u64, len, byte)?;
        model[at..][..len].fill(byte);
        if flush < 16 {
            drive.0.sync_data()?;
        }
        load.writes.fetch_add(1, SeqCst);
    }
    Ok(model)
}

/// Reads a view past its page cache.
fn page_in(path: &Path, load: &Load) -> io::Result<()> {
    let (file, mut page) = (File::open(path)?, [0; 4096]);
    while !load.stop.load(SeqCst) {
        rustix::fs::fadvise(&file, 0, None, Advice::DontNeed)?;
        file.read_exact_at(&mut page, 8192)?;
        assert_eq!(page, [BASE; 4096]);
    }
    Ok(())
}

async fn guests_under_load_notice_no_kill(node: &Node) -> Outcome {
    if !can_resend() {
        skip("before Linux 6.9, FUSE requests in flight fail when the worker dies");
        return Ok(());
    }
    let blockd = node.connect().await?;
    let mut disk = blockd.attach("vm", &[node.base]).await?;
    let view = blockd.view("vm", &[node.base]).await?;
    let load = Arc::new(Load::default());
    let guests = [1 << 20, 2 << 20].map(|start| {
        let (path, load) = (disk.path().to_owned(), load.clone());
        (start, thread::spawn(move || guest(&path, start, &load)))
    });
    let (path, paging) = (view.path().to_owned(), load.clone());
    let pager = thread::spawn(move || page_in(&path, &paging));

    for round in 0..40 {
        // Some kills come while the last worker's successor is still recovering.
        let goal = load.writes.load(SeqCst) + round % 3 * 10;
        let failed = || guests.iter().any(|(_, guest)| guest.is_finished());
        eventually("the guests go on", || load.writes.load(SeqCst) >= goal || failed()).await;
        let role = if round % 5 == 4 { "keeper" } else { "worker" };
        let seal = async {
            tokio::time::sleep(Duration::from_millis(round % 4)).await;
            disk.seal().await
        };
        let kill = async {
            tokio::time::sleep(Duration::from_millis(2)).await;
            node.kill(role).await;
        };
        tokio::join!(seal, kill).0?;
        if round % 8 == 7 {
            let old = disk.layers().split_off(1);
            disk.restack(&[vec![node.base], node.layers.merge(&old)?].concat()).await?;
            old.into_iter().try_for_each(|id| node.layers.remove(id))?;
        }
    }

    load.stop.store(true, SeqCst);
    pager.join().expect("the pager")?;
    let models = guests.map(|(start, guest)| (start, guest.join().expect("a guest")));
    disk.seal().await?;
    let stack = node.layers.stack(&disk.layers())?;
    for (start, model) in models {
        let mut sealed = vec![0; 1 << 20];
        stack.read_at(&mut sealed, start)?;
        assert!(sealed == model?);
    }
    assert_eq!(node.layers.list()?.len(), disk.layers().len());
    assert_eq!(blockd.view("new", &[node.base]).await?.path(), view.path());
    drop((disk, view));
    blockd.shutdown().await;
    Ok(())
}

async fn losing_both_processes_starts_clean(node: &Node) -> Outcome {
    let blockd = node.connect().await?;
    let mut disk = blockd.attach("vm", &[node.base]).await?;
    blockd.view("vm", &[node.base]).await?.leave();
    Drive::open(disk.path())?.fill(0, 512, 1)?;
    node.kill_all().await;

    let error = disk.seal().await.expect_err("a lost disk");
    assert_eq!(error.to_string(), "the block daemon has lost this disk");
    let (disks, views) = node.connect().await?.adopt().await?;
    assert!(disks.is_empty() && views.is_empty() && !disk.path().exists());
    assert_eq!(node.leftovers(), 0);
    disk.detach().await?;

    let fresh = blockd.attach("vm", &[node.base]).await?;
    assert_eq!(Drive::open(fresh.path())?.read(0, 512)?, [BASE; 512]);
    Ok(fresh.detach().await?)
}

async fn losing_the_mount_ends_the_daemon(node: &Node) -> Outcome {
    let disk = node.connect().await?.attach("vm", &[node.base]).await?;
    Drive::open(disk.path())?.fill(0, 512, 1)?;
    let flags = UnmountFlags::FORCE | UnmountFlags::DETACH;
    rustix::mount::unmount(node.config.dir.join("mnt"), flags)?;
    eventually("the daemon exits", || node.processes("").is_empty()).await;
    assert_eq!((node.leftovers(), disk.path().exists()), (0, false));
    disk.leave();
    Ok(())
}

async fn a_disk_whose_layer_is_gone_is_lost_alone(node: &Node) -> Outcome {
    let blockd = node.connect().await?;
    let layer = node.layers.writer(LayerId::random(), 1 << 20)?.finish()?[0];
    let doomed = blockd.attach("doomed", &[layer]).await?;
    let spared = blockd.attach("spared", &[node.base]).await?;
    let drive = Drive::open(doomed.path())?;
    drive.fill(0, 512, 1)?;
    doomed.leave();
    spared.leave();
    node.layers.remove(layer)?;
    fs::write(node.config.dir.join("attached/0000000000000009"), "{ torn")?;
    node.kill("worker").await;

    let [spared] = blockd.adopt().await?.0.try_into().expect("one disk");
    assert_eq!((spared.name(), node.leftovers()), ("spared", 1));
    assert!(node.log().contains(&format!("doomed is lost: layer {layer} is missing")));
    drive.read(0, 512).expect_err("a read from a lost disk");
    assert_eq!(Drive::open(spared.path())?.read(0, 512)?, [BASE; 512]);
    assert_eq!(spared.backend(), node.config.backend);
    Ok(spared.detach().await?)
}
