//! Writes the guest's file systems to their disks.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

/// How long a file system that the guest has mounted for itself may hold a sync up.
const MOUNT_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns when all that was written to `disks`, which are mount points, has reached them.
///
/// Other file systems count too, since one on a loop device ends up in a file on a disk. But the
/// kernel's `sync` waits without end for one whose FUSE or NFS server hangs. So when it takes
/// long, only the disks are waited for in full.
pub async fn sync(disks: Vec<PathBuf>) -> io::Result<()> {
    // While one call is stuck, later ones wait here, so that they do not use up envd's threads.
    static TURN: Semaphore = Semaphore::const_new(1);
    let mut everything = pin!(async {
        let turn = TURN.acquire().await;
        let sync = move || {
            rustix::fs::sync();
            drop(turn);
        };
        spawn_blocking(sync).await
    });
    if let Ok(ended) = timeout(MOUNT_TIMEOUT, &mut everything).await {
        return Ok(ended?);
    }
    let only_disks = spawn_blocking(move || {
        // Like `sync`, this reports no errors: they are the guest's, and it has been told of them.
        for disk in disks.iter().flat_map(File::open) {
            let _ = rustix::fs::syncfs(disk);
        }
    });
    only_disks.await?;
    // It may have been the disks that were slow, with the other file systems still to come.
    let _ = timeout(MOUNT_TIMEOUT, everything).await;
    Ok(())
}
