//! Setup as a whole, in a folder that already has the Debian parts.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Mutex;

use tempfile::TempDir;

use crate::kernel::tests::kernel;
use crate::record::Debian;
use crate::store::DATA;
use crate::{Assets, Digest, Error, Progress, SetupOptions, debian};

#[derive(Default)]
pub struct Steps(Mutex<Vec<String>>);

impl Progress for Steps {
    fn progress(&self, step: &str, _: u64, _: u64) {
        self.0.lock().unwrap().push(step.into());
    }
}

fn prepared() -> (TempDir, Assets, SetupOptions) {
    let dir = tempfile::tempdir().unwrap();
    let assets = Assets::open(&dir.path().join("assets")).unwrap();
    let [rootfs, kernel_package, bash, busybox, toolkit] =
        ["tar", "deb", "a bash", "a busybox", "tools"]
            .map(|text| assets.add(text.as_bytes(), DATA).unwrap());
    let debian =
        Debian { recipe: debian::recipe(), rootfs, kernel_package, bash, busybox, toolkit };
    assets.update(|record| Ok(record.debian.replace(debian))).unwrap();
    fs::write(dir.path().join("vmlinux"), kernel()).unwrap();
    fs::write(dir.path().join("virtio_blk.ko"), "a driver").unwrap();
    let options = SetupOptions {
        kernel: Some(dir.path().join("vmlinux")),
        kernel_modules: Some(dir.path().into()),
        firecracker_url: Some("http://127.0.0.1:1".into()),
        debian_mirror: Some("http://127.0.0.1:1".into()),
        ..SetupOptions::default()
    };
    (dir, assets, options)
}

/// The names and contents of a `newc` archive.
fn members(mut archive: &[u8]) -> Vec<(String, Vec<u8>)> {
    let mut members = Vec::new();
    while !archive.is_empty() {
        assert_eq!(&archive[..6], b"070701");
        let [size, name_size] = [54, 94]
            .map(|at| usize::from_str_radix(str::from_utf8(&archive[at..at + 8]).unwrap(), 16));
        let (size, name_end) = (size.unwrap(), 110 + name_size.unwrap());
        let name = String::from_utf8(archive[110..name_end - 1].to_vec()).unwrap();
        archive = &archive[name_end.next_multiple_of(4)..];
        members.push((name, archive[..size].to_vec()));
        archive = &archive[size.next_multiple_of(4)..];
    }
    members
}

#[tokio::test]
async fn setup_is_repeatable_and_follows_its_options() {
    let (_dir, assets, mut options) = prepared();
    let first = assets.install(&options, &Steps::default()).await.unwrap();
    assert_eq!(first.runtime.kernel, Digest::of(&kernel()));
    assert_eq!(first.warnings.len(), usize::from(first.runtime.firecracker.is_none()));
    let initramfs = assets.path(&first.runtime.initramfs);
    assert_eq!(fs::metadata(&initramfs).unwrap().permissions().mode() & 0o777, 0o444);
    let members = members(&fs::read(&initramfs).unwrap());
    assert!(members[0].0 == "init" && members[0].1.starts_with(b"\x7fELF"));
    for (name, content) in [
        ("dev/console", ""),
        ("modules/00-virtio_blk.ko", "a driver"),
        ("tools/bin/bash", "a bash"),
        ("tools/bin/busybox", "a busybox"),
    ] {
        assert!(members.contains(&(name.into(), content.into())), "{name}");
    }

    let left_behind = assets.dir.join("tmp/interrupted");
    fs::create_dir(&left_behind).unwrap();
    let steps = Steps::default();
    assert_eq!(assets.install(&options, &steps).await.unwrap().runtime, first.runtime);
    assert!(steps.0.lock().unwrap().is_empty() && !left_behind.exists());

    options.kernel_modules = None;
    let second = assets.install(&options, &steps).await.unwrap();
    assert_ne!(second.runtime.initramfs, first.runtime.initramfs);
    assert!(initramfs.exists(), "snapshots may still need it");
}

#[tokio::test]
async fn a_new_envd_gets_a_new_initramfs() {
    let (_dir, assets, options) = prepared();
    let runtime = assets.install(&options, &Steps::default()).await.unwrap().runtime;
    let archive = assets.add(b"an older initramfs", DATA).unwrap();
    let older = crate::record::Initramfs { envd: Digest::of(b"an older envd"), archive };
    assets.update(|record| Ok(record.initramfs.replace(older))).unwrap();
    assert_eq!(assets.current().unwrap(), runtime);
}

#[test]
fn an_unusable_folder_says_what_to_do() {
    let dir = tempfile::tempdir().unwrap();
    let assets = Assets::open(dir.path()).unwrap();
    assert!(assets.current().unwrap_err().to_string().ends_with("run `coppice setup`"));
    fs::write(dir.path().join("installed.json"), r#"{"version": 2, "kernel": 1}"#).unwrap();
    assert!(matches!(assets.current(), Err(Error::RecordVersion { version: 2, .. })));
    fs::write(dir.path().join("installed.json"), "{").unwrap();
    assert!(matches!(assets.current(), Err(Error::DamagedRecord { .. })));
}

#[test]
fn another_program_is_not_taken_for_firecracker() {
    let (_dir, assets, _) = prepared();
    let error = assets.set_firecracker(Path::new("/bin/true")).unwrap_err();
    assert!(matches!(error, Error::NotFirecracker { .. }), "{error}");
    assert_eq!(assets.record().unwrap().firecracker, None);
}
