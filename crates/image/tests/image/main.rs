//! Conversion, judged by e2fsck, debugfs, umoci, skopeo and a real registry.
#![cfg(test)]

mod bad_input;
mod build;
mod conversion;
mod faults;
mod inspect;
mod overlaybd;
mod registry;

use std::process::Command;
use std::sync::Mutex;

use coppice_image::{Converted, Error, ErrorKind, LocalImage, Observer};
use coppice_layers::{LayerDir, LayerId};
use tempfile::TempDir;

/// A folder of layers, and what conversions into it reported.
struct Store {
    dir: LayerDir,
    log: std::sync::Arc<Log>,
    _temp: TempDir,
}

#[derive(Default)]
struct Log {
    claims: Mutex<Vec<LayerId>>,
    progress: Mutex<Vec<(String, u64, u64)>>,
}

impl Observer for Log {
    fn claim(&self, layer: LayerId) {
        self.claims.lock().unwrap().push(layer);
    }

    fn progress(&self, step: &str, done: u64, total: u64) {
        self.progress.lock().unwrap().push((step.into(), done, total));
    }
}

impl Store {
    fn new() -> Self {
        let temp = TempDir::new().unwrap();
        Self { dir: LayerDir::open(temp.path()).unwrap(), log: Default::default(), _temp: temp }
    }

    fn import(&self, source: &str) -> Result<Converted, Error> {
        self.import_stream(&export(&LocalImage::parse(source).unwrap()?))
    }

    fn import_stream(&self, stream: &[u8]) -> Result<Converted, Error> {
        coppice_image::import(stream, &self.dir, &*self.log)
    }

    fn files(&self) -> usize {
        self.dir.path().read_dir().unwrap().count()
    }

    fn bytes(&self, layers: &[LayerId]) -> Vec<Vec<u8>> {
        layers.iter().map(|&id| std::fs::read(self.dir.file(id)).unwrap()).collect()
    }
}

fn export(image: &LocalImage) -> Vec<u8> {
    let mut stream = Vec::new();
    image.export(&mut stream).unwrap();
    assert_eq!(stream.len() as u64, image.size());
    stream
}

/// Runs a shell script with `arguments` as `$1` and so on, and returns its output.
#[track_caller]
fn sh(script: &str, arguments: &[&dyn AsRef<std::ffi::OsStr>]) -> String {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; umask 022; {script}");
    let output = Command::new("sh").args(["-ec", &script, "sh"]).args(arguments).output().unwrap();
    let (out, err) = (output.stdout, String::from_utf8_lossy(&output.stderr));
    let out = String::from_utf8_lossy(&out).into_owned();
    assert!(output.status.success(), "{script}: {}\n{out}{err}", output.status);
    out
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T, Error>, kind: ErrorKind, cause: &str) {
    let error = outcome.expect_err(cause);
    let message = coppice_protocol::error_chain(&error);
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
    assert_eq!(error.kind(), kind, "{message}");
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, bound: usize) -> usize {
        usize::try_from(self.next()).unwrap() % bound
    }

    fn bytes(&mut self, length: usize) -> Vec<u8> {
        std::iter::repeat_with(|| self.next().to_le_bytes()).flatten().take(length).collect()
    }
}
