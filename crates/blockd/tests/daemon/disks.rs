use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::unix::fs::{FileExt, FileTypeExt, PermissionsExt},
    path::Path,
};

use coppice_blockd::Backend;
use coppice_layers::LayerId;

use crate::node::{BASE, Drive, Node, Outcome, SIZE, eventually, on_both_backends, run};

on_both_backends!(
    disks_on_one_stack_are_separate,
    a_seal_takes_every_completed_write,
    a_merged_stack_frees_the_old_layers,
    a_full_host_disk_fails_writes_and_seals_but_loses_nothing,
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

async fn a_full_host_disk_fails_writes_and_seals_but_loses_nothing(node: &Node) -> Outcome {
    let mut disk = node.connect().await?.attach("disk", &[node.base]).await?;
    let drive = Drive::open(disk.path())?;
    drive.fill(0, 4096, 1)?;
    let filler = node.path("filler");
    io::copy(&mut io::repeat(1), &mut File::create(&filler)?).expect_err("a full disk");

    drive.fill(8192, 4096, 2).expect_err("a write that needs space");
    assert!(disk.write_errors().await?.is_some_and(|error| error.contains("No space left")));
    assert_eq!(disk.write_errors().await?, None);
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
