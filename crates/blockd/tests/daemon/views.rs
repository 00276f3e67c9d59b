use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, PermissionsExt},
    ptr, thread,
};

use coppice_blockd::Backend;
use rustix::{
    mm::{MapFlags, ProtFlags},
    process::{Signal, Uid},
};

use crate::node::{BASE, Drive, SIZE, eventually, run, signal};

#[test]
fn holders_share_one_file_that_nobody_can_change() {
    run(Backend::Fuse, async |node| {
        let blockd = node.connect().await?;
        let stack = [node.base];
        let (a, b) = tokio::try_join!(blockd.view("a", &stack), blockd.view("b", &stack))?;
        assert_eq!((a.path(), a.name(), a.layers()), (b.path(), "a", vec![node.base]));
        a.release().await;

        let file = File::open(b.path())?;
        let metadata = file.metadata()?;
        assert_eq!((metadata.len(), metadata.permissions().mode()), (SIZE, libc::S_IFREG | 0o444));
        File::options().write(true).open(b.path()).expect_err("even root cannot write");
        fs::set_permissions(b.path(), Permissions::from_mode(0o666)).expect_err("a fixed mode");

        let (len, protection) = (2 << 20, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new and private, and is used only within its length.
        unsafe {
            let at =
                rustix::mm::mmap(ptr::null_mut(), len, protection, MapFlags::PRIVATE, &file, 0)?;
            let memory = std::slice::from_raw_parts_mut(at.cast::<u8>(), len);
            assert_eq!(memory[(1 << 20) - 1..][..2], [BASE, 0]);
            memory.fill(1);
            rustix::mm::munmap(at, len)?;
        }
        assert!(fs::read(b.path())?[..1 << 20] == [BASE; 1 << 20]);
        b.release().await;
        Ok(())
    });
}

#[test]
fn a_released_view_stays_warm_until_its_layer_is_removed() {
    run(Backend::Fuse, async |node| {
        let blockd = node.connect().await?;
        let first = blockd.view("first", &[node.base]).await?;
        let path = first.path().to_owned();
        File::open(&path)?.read_exact_at(&mut [0; 4096], 0)?;
        first.release().await;
        assert_eq!(blockd.adopt().await?.1.len(), 0);

        let second = blockd.view("second", &[node.base]).await?;
        assert_eq!(second.path(), path);
        // With the worker stopped, only the page cache can answer.
        let (file, worker, mut byte) = (File::open(&path)?, node.processes("worker")[0], [0]);
        signal(worker, Signal::STOP);
        file.read_exact_at(&mut byte, 0)?;
        signal(worker, Signal::CONT);
        assert_eq!(byte, [BASE]);
        drop(file);
        second.release().await;

        node.layers.remove(node.base)?;
        eventually("the view is dropped", || !path.exists() && !node.holds_deleted_files()).await;
        Ok(())
    });
}

#[test]
fn any_user_can_open_a_bind_mount_but_not_the_folder() {
    run(Backend::Fuse, async |node| {
        let blockd = node.connect().await?;
        let disk = blockd.attach("vm", &[node.base]).await?;
        let view = blockd.view("vm", &[node.base]).await?;
        for (name, source) in [("disk", disk.path()), ("memory", view.path())] {
            File::create(node.path(name))?;
            rustix::mount::mount_bind(source, node.path(name))?;
        }
        let as_vmm = || {
            rustix::thread::set_thread_uid(Uid::from_raw(54321))?;
            File::open(disk.path()).expect_err("a private folder");
            File::options().write(true).open(node.path("memory")).expect_err("a read-only view");
            File::open(node.path("memory"))?.read_exact_at(&mut [0], 0)?;
            Drive::open(&node.path("disk"))?.fill(0, 512, 1)
        };
        thread::scope(|scope| scope.spawn(as_vmm).join()).unwrap()?;
        assert_eq!(Drive::open(disk.path())?.read(0, 512)?, [1; 512]);
        view.release().await;
        Ok(disk.detach().await?)
    });
}
