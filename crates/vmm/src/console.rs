//! The tail of what a VMM and its guest's serial port printed.
//!
//! They write to a FIFO in the jail, so the output is bounded and a restarted node can read on.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use coppice_supervise::supervise;
use parking_lot::Mutex;
use rustix::fs::{FileType, OFlags};
use tokio::net::unix::pipe::Receiver;
use tokio::task::JoinSet;

use crate::root::{CONSOLE, Root};

const KEPT_BYTES: usize = 16 << 10;
/// Between reads, so that a guest which prints without end waits, and costs the node little.
const PACE: Duration = Duration::from_millis(20);

pub(crate) struct Console {
    pipe: Arc<Receiver>,
    tail: Arc<Mutex<VecDeque<u8>>>,
    _reader: JoinSet<()>,
}

impl Console {
    pub(crate) fn open(root: &Root) -> io::Result<Self> {
        // Open for writing too, so that the pipe never reports its end.
        let pipe = Receiver::from_file(root.entry(CONSOLE, FileType::Fifo, OFlags::RDWR)?)?;
        let (pipe, tail) = (Arc::new(pipe), Arc::<Mutex<VecDeque<u8>>>::default());
        let mut reader = JoinSet::new();
        let shared = (pipe.clone(), tail.clone());
        reader.spawn(supervise("the reader of a VM's console", move || {
            let (pipe, tail) = shared.clone();
            async move {
                while pipe.readable().await.is_ok() {
                    keep(&tail, |buffer| pipe.try_read(buffer));
                    tokio::time::sleep(PACE).await;
                }
            }
        }));
        Ok(Self { pipe, tail, _reader: reader })
    }

    /// The lines most likely to say why the VM ended.
    pub(crate) fn console_excerpt(&self) -> String {
        for _ in 0..16 {
            keep(&self.tail, |buffer| Ok(rustix::io::read(&*self.pipe, buffer)?));
        }
        let output = String::from_utf8_lossy(self.tail.lock().make_contiguous()).into_owned();
        tracing::debug!(?output, "a VM has ended");
        summarise(&output)
    }
}

fn keep(tail: &Mutex<VecDeque<u8>>, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) {
    let mut buffer = [0; 4096];
    let mut tail = tail.lock();
    let len = read(&mut buffer).unwrap_or(0);
    let excess = (tail.len() + len).saturating_sub(KEPT_BYTES);
    tail.drain(..excess);
    tail.extend(&buffer[..len]);
}

/// A kernel's reason for a panic and what led up to it, or else the last lines.
fn summarise(output: &str) -> String {
    let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let panic = lines.iter().position(|line| line.contains("Kernel panic"));
    let end = panic.map_or(lines.len(), |index| index + 1);
    let printable = |line: &&str| line.chars().filter(|c| !c.is_control()).take(200).collect();
    // After an oops, the lines just before the panic are only registers.
    let oops = panic.and_then(|index| {
        let first = |word| lines[..index].iter().find(|line| line.contains(word)).copied();
        Some([first("Oops: ")?, first("RIP: ").or(first("pc : "))?, lines[index]])
    });
    let chosen = oops.as_ref().map_or(&lines[end.saturating_sub(3)..end], |oops| oops);
    chosen.iter().map(printable).collect::<Vec<String>>().join(" | ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_oops_is_told_without_its_registers() {
        let output = "Oops: int3\nCPU: 0\nRIP: f\nRAX: 1\nRIP: f\nCR2: 2\nKernel panic: x\n";
        assert_eq!(super::summarise(output), "Oops: int3 | RIP: f | Kernel panic: x");
    }

    #[test]
    fn a_panic_is_told_without_its_backtrace() {
        let output = "a\nb\r\n\nc\x1b\nKernel panic - not syncing: x\nCall Trace:\n dump\n";
        assert_eq!(super::summarise(output), "b | c | Kernel panic - not syncing: x");
    }
}
