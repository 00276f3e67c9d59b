use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::unix::fs::{FileExt, FileTypeExt, PermissionsExt},
    path::Path,
    thread::{self, JoinHandle},
};

use coppice_blockd::{Backend, Blockd, Disk, DiskUsage};
use coppice_layers::{LayerId, Space};
use rustix::{fs::FallocateFlags, ioctl::Setter};

use crate::node::{BASE, Drive, Node, Outcome, SIZE, eventually, on_both_backends, run};

on_both_backends!(
    disks_on_one_stack_are_separate,
    a_seal_takes_every_completed_write,
    a_merged_stack_frees_the_old_layers,
    a_full_host_disk_fails_seals_but_loses_nothing,
    a_flood_waits_for_room_and_holds_up_no_other_disk,
    a_write_to_a_full_host_disk_waits_until_its_disk_is_released,
    a_discard_frees_space_and_reads_as_zeros,
    damage_is_an_error_that_names_the_layer,
);

async fn disks_on_one_stack_are_separate(node: &Node) -> Outcome {
    let blockd = node.connect().await?;
    let (a, b) = (blockd.attach("a", &[node.base]).await?, blockd.attach("b", &[node.base]).await?);
    assert_eq!((a.name(), a.layers(), a.backend()), ("a", vec![node.base], node.config.backend));
    let file = fs::metadata(a.path())?;
    match node.config.backend {
        Backend::Fuse => assert_eq!(file.permissions().mode(), libc::S_IFREG | 0o666),
        Backend::Ublk => assert!(file.file_type().is_block_device()),
    }

    let mut drive = Drive::open(a.path())?;
    assert_eq!(drive.0.seek(SeekFrom::End(0))?, SIZE);
    drive.fill(512, 512, 1)?;
    drive.fill(SIZE - 65536, 65536, 2)?;
    drive.0.sync_data()?;
    assert_eq!(drive.read(0, 1536)?, [[BASE; 512], [1; 512], [BASE; 512]].concat());
    assert_eq!(drive.read(SIZE - 512, 512)?, [2; 512]);
    assert_eq!(Drive::open(b.path())?.read(0, 1536)?, [BASE; 1536]);
    drive.fill(SIZE, 512, 1).expect_err("a write past the end");
    assert_eq!(a.write_errors().await?, None);

    let paths = [a.path().to_owned(), b.path().to_owned()];
    a.detach().await?;
    drive.fill(0, 512, 1).expect_err("a write to a detached disk");
    drop(b);
    eventually("both are gone", || !paths.iter().any(|path| path.exists())).await;
    assert_eq!(node.layers.list()?, [node.base]);
    Ok(())
}

async fn a_seal_takes_every_completed_write(node: &Node) -> Outcome {
    let blockd = node.connect().await?;
    let mut disk = blockd.attach("source", &[node.base]).await?;
    disk.seal().await?;
    assert_eq!(disk.layers(), [node.base]);

    // Buffered, so on ublk it is still in the device's page cache.
    let buffered = File::options().write(true).open(disk.path())?;
    buffered.write_all_at(&vec![1; 3 << 20], 4096)?;
    disk.seal().await?;
    Drive::open(disk.path())?.fill(4096, 4096, 2)?;
    assert_eq!(disk.layers().len(), 2);
    node.layers.verify(disk.layers()[1])?;

    let fork = blockd.attach("fork", &disk.layers()).await?;
    let mut content = vec![0; 4096 + (3 << 20) + 1];
    File::open(fork.path())?.read_exact_at(&mut content, 0)?;
    assert!(content == [vec![BASE; 4096], vec![1; 3 << 20], vec![0]].concat());
    fork.detach().await?;
    Ok(disk.detach().await?)
}

async fn a_merged_stack_frees_the_old_layers(node: &Node) -> Outcome {
    let mut disk = node.connect().await?.attach("disk", &[node.base]).await?;
    let drive = Drive::open(disk.path())?;
    for generation in 1..4 {
        drive.fill(u64::from(generation) * 512, 512, generation)?;
        disk.seal().await?;
    }
    drive.fill(0, 512, 9)?;
    let old = disk.layers().split_off(1);
    let stack = [vec![node.base], node.layers.merge(&old)?].concat();
    let missing = LayerId::random();
    let error = disk.restack(&[missing]).await.expect_err("a missing layer");
    assert_eq!(error.to_string(), format!("layer {missing} is missing"));
    disk.restack(&stack).await?;
    old.into_iter().try_for_each(|id| node.layers.remove(id))?;

    eventually("the old layers are closed", || !node.holds_deleted_files()).await;
    node.kill("worker").await;
    assert_eq!(disk.layers(), stack);
    assert_eq!(drive.read(0, 2048)?, [[9; 512], [1; 512], [2; 512], [3; 512]].concat());
    Ok(disk.detach().await?)
}

/// Writes ones to the first `mib` of a disk, on a thread of its own.
fn flood(disk: &Disk, mib: u64) -> io::Result<JoinHandle<io::Result<()>>> {
    let drive = Drive::open(disk.path())?;
    Ok(thread::spawn(move || (0..mib * 16).try_for_each(|n| drive.fill(n << 16, 65536, 1))))
}

async fn await_waiting(blockd: &Blockd) -> coppice_blockd::Result<DiskUsage> {
    for _ in 0..6000 {
        if let Some(usage) = blockd.usage(0).await?.pop().filter(|usage| usage.is_waiting) {
            return Ok(usage);
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    panic!("no write waits");
}

async fn a_flood_waits_for_room_and_holds_up_no_other_disk(node: &Node) -> Outcome {
    let blockd = node.connect().await?;
    let hog = blockd.attach("hog", &[node.base]).await?;
    let other = blockd.attach("other", &[node.base]).await?;
    fs::write(node.path("filler"), vec![1; 24 << 20])?;
    let writer = flood(&hog, 32)?;
    let usage = await_waiting(&blockd).await?;
    let space = Space::of(node.layers.path())?;
    assert!(usage.name == "hog" && usage.stored_bytes > 16 << 20, "{usage:?}");
    assert!((2 * space.unit()..space.low_mark(0)).contains(&space.available), "{space:?}");

    let drive = Drive::open(other.path())?;
    (0..32).try_for_each(|n| drive.fill(n * 4096, 4096, 2).and_then(|()| drive.0.sync_data()))?;
    assert!(!writer.is_finished());
    fs::remove_file(node.path("filler"))?;
    writer.join().expect("the writer")?;
    let drive = Drive::open(hog.path())?;
    assert!((0..32 * 16).all(|n| drive.read(n << 16, 65536).is_ok_and(|it| it == [1; 65536])));
    assert_eq!((hog.write_errors().await?, other.write_errors().await?), (None, None));
    Ok(())
}

async fn a_write_to_a_full_host_disk_waits_until_its_disk_is_released(node: &Node) -> Outcome {
    let blockd = node.connect().await?;
    let disk = blockd.attach("disk", &[node.base]).await?;
    let mut filler = File::create(node.path("filler"))?;
    io::copy(&mut io::repeat(1), &mut filler).expect_err("a full disk");
    let writer = flood(&disk, 16)?;
    blockd.give_up(&await_waiting(&blockd).await?, "a reason");
    assert_eq!((disk.lost().await.evidence.as_str(), writer.is_finished()), ("a reason", false));
    disk.detach().await?;
    writer.join().expect("the writer").expect_err("a write to a detached disk");
    Ok(filler.set_len(0)?)
}

async fn a_discard_frees_space_and_reads_as_zeros(node: &Node) -> Outcome {
    let blockd = node.connect().await?;
    let disk = blockd.attach("disk", &[node.base]).await?;
    let (drive, before) = (Drive::open(disk.path())?, Space::of(node.layers.path())?.available);
    (16..256).try_for_each(|n| drive.fill(n << 16, 65536, 1))?;
    let range = [4096, SIZE - 4096];
    if disk.backend() == Backend::Ublk {
        const BLKDISCARD: rustix::ioctl::Opcode = rustix::ioctl::opcode::none(0x12, 119);
        // SAFETY: this ioctl reads two u64, an offset and a length.
        unsafe { rustix::ioctl::ioctl(&drive.0, Setter::<BLKDISCARD, [u64; 2]>::new(range))? };
    } else {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&drive.0, punch, range[0], range[1])?;
    }
    assert!(before - Space::of(node.layers.path())?.available < 65536);
    assert_eq!(blockd.usage(0).await?[0].hidden_bytes, (1 << 20) - 4096);
    node.kill("worker").await;
    assert_eq!(drive.read(0, 8192)?, [[BASE; 4096], [0; 4096]].concat());
    assert_eq!(drive.read(8 << 20, 4096)?, [0; 4096]);
    Ok(disk.detach().await?)
}

async fn a_full_host_disk_fails_seals_but_loses_nothing(node: &Node) -> Outcome {
    let mut disk = node.connect().await?.attach("disk", &[node.base]).await?;
    let drive = Drive::open(disk.path())?;
    drive.fill(0, 4096, 1)?;
    let filler = node.path("filler");
    io::copy(&mut io::repeat(1), &mut File::create(&filler)?).expect_err("a full disk");

    // A block at a time, so that each step of the seal runs out of space in turn.
    let filler = File::options().write(true).open(filler)?;
    let mut failures = 0;
    while let Err(error) = disk.seal().await {
        assert!(error.to_string().contains("No space left"), "{error}");
        assert_eq!((disk.layers(), node.layers.list()?), (vec![node.base], vec![node.base]));
        failures += 1;
        drive.fill(0, 512, failures)?;
        filler.set_len(filler.metadata()?.len() - 4096)?;
    }
    assert!(failures >= 4);
    node.layers.verify(disk.layers()[1])?;
    assert_eq!(drive.read(0, 1024)?, [[failures; 512], [1; 512]].concat());
    assert_eq!(drive.read(8192, 512)?, [BASE; 512]);
    Ok(disk.detach().await?)
}

async fn damage_is_an_error_that_names_the_layer(node: &Node) -> Outcome {
    let blockd = node.connect().await?;
    let disk = blockd.attach("victim", &[node.base]).await?;
    let layer = File::options().write(true).open(node.layers.file(node.base))?;
    layer.write_all_at(b"rot", 4096)?;
    let drive = Drive::open(disk.path())?;
    assert_eq!(drive.read(0, 512).map_err(|error| error.raw_os_error()), Err(Some(libc::EIO)));
    assert_eq!(drive.read(4096, 512)?, [BASE; 512]);
    let named = format!("layer {} is damaged", node.base);
    assert!(node.log().contains(&format!("disk victim: I/O error 1: {named}")));

    layer.set_len(20480)?;
    let error = blockd.attach("next", &[node.base]).await.expect_err("a cut layer");
    assert!(error.to_string().starts_with(&named), "{error}");
    let error = blockd.attach("empty", &[]).await.expect_err("no layers");
    assert!(error.to_string().contains("at least one layer"), "{error}");
    Ok(disk.detach().await?)
}

#[test]
fn the_host_does_not_look_for_partitions() {
    run(Backend::Ublk, async |node| {
        // A DOS partition table with one Linux partition of 2048 sectors at sector 2048.
        let mut table = [0; 4096];
        table[450..462].copy_from_slice(&[0x83, 0, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0]);
        table[510..512].copy_from_slice(&[0x55, 0xAA]);
        let mut writer = node.layers.writer(LayerId::random(), SIZE)?;
        writer.write(0, &table)?;
        let disk = node.connect().await?.attach("disk", &writer.finish()?).await?;
        // Opening it is what runs a pending scan.
        drop(File::open(disk.path())?);

        let name = disk.path().file_name().unwrap().to_str().unwrap();
        let device = Path::new("/sys/block").join(name);
        assert!(!device.join(format!("{name}p1")).exists());
        let reads = fs::read_to_string(device.join("stat"))?;
        assert_eq!(reads.split_whitespace().next(), Some("0"));
        Ok(disk.detach().await?)
    });
}

#[test]
fn a_disk_falls_back_to_fuse_when_no_ublk_device_can_be_made() {
    run(Backend::Fuse, async |node| {
        if Path::new("/dev/ublk-control").exists() {
            rustix::mount::mount_bind("/dev/null", "/dev/ublk-control")?;
        }
        let config = coppice_blockd::Config { backend: Backend::Ublk, ..node.config.clone() };
        let disk = coppice_blockd::Blockd::start(config).await?.attach("d", &[node.base]).await?;
        assert_eq!(disk.backend(), Backend::Fuse);
        assert_eq!(Drive::open(disk.path())?.read(0, 512)?, [BASE; 512]);
        Ok(disk.detach().await?)
    });
}
