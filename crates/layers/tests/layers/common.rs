use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::Arc,
};

use coppice_layers::{LayerDir, LayerId, Result, Stack, Writable};
use tempfile::TempDir;

pub const BLOCK: usize = 4096;

/// A layer folder, and beside it room for writable layers.
pub struct Store {
    pub scratch: TempDir,
    pub dir: LayerDir,
}

impl Store {
    pub fn new() -> Self {
        let scratch = TempDir::new().expect("a temporary folder");
        Self { dir: LayerDir::open(scratch.path().join("layers")).expect("a folder"), scratch }
    }

    /// A layer for `size` bytes that holds `data` at its start.
    pub fn layer(&self, size: u64, data: &[u8]) -> LayerId {
        let mut writer = self.dir.writer(LayerId::random(), size).expect("a writer");
        writer.write(0, data).expect("a write");
        writer.finish().expect("a layer")[0]
    }

    pub fn stack(&self, ids: &[LayerId]) -> Arc<Stack> {
        Arc::new(self.dir.stack(ids).expect("a stack"))
    }

    pub fn writable(&self, ids: &[LayerId]) -> Writable {
        Writable::new(self.scratch.path(), LayerId::random(), self.stack(ids)).expect("a writable")
    }

    pub fn reopen(&self, id: LayerId, ids: &[LayerId]) -> Result<Writable> {
        Writable::reopen(self.scratch.path(), id, self.stack(ids), &self.dir)
    }

    /// One of a writable layer's files.
    pub fn file(&self, id: LayerId, extension: &str) -> std::path::PathBuf {
        self.scratch.path().join(format!("{id}.{extension}"))
    }
}

/// Bytes that differ by seed and by position, and are never zero.
pub fn pattern(seed: u8, len: usize) -> Vec<u8> {
    let byte = |at: usize| (at / 7).wrapping_mul(0x9E37_79B1).to_le_bytes()[2].wrapping_add(seed);
    (0..len).map(|at| byte(at).max(1)).collect()
}

/// What `read` puts in a buffer that does not start out as zeros.
pub fn read(len: usize, read: impl FnOnce(&mut [u8]) -> Result<()>) -> Vec<u8> {
    let mut buf = vec![0xEE; len];
    read(&mut buf).expect("a read");
    buf
}

pub fn overwrite(path: &Path, bytes: &[u8]) {
    fs::set_permissions(path, Permissions::from_mode(0o600)).expect("a file of ours");
    fs::write(path, bytes).expect("a write");
}

/// Says so past the test harness, which hides what a passing test prints.
pub fn skip(reason: &str) {
    writeln!(io::stderr(), "\nSKIPPED: {reason}").expect("a standard error");
}
