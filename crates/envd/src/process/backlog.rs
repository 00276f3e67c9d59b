//! The recent output of one command. A position counts the bytes of all its streams together.

use std::collections::VecDeque;

use coppice_protocol::envd::process::Output;

/// The most bytes in one event.
pub const CHUNK: usize = 32 << 10;
/// What a chunk costs beyond its bytes, roughly.
const OVERHEAD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Stdout,
    Stderr,
    Pty,
}

impl Source {
    pub fn output(self, bytes: Vec<u8>) -> Output {
        match self {
            Self::Stdout => Output::Stdout(bytes),
            Self::Stderr => Output::Stderr(bytes),
            Self::Pty => Output::Pty(bytes),
        }
    }
}

struct Chunk {
    end: u64,
    source: Source,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Backlog {
    chunks: VecDeque<Chunk>,
    start: u64,
    end: u64,
}

impl Backlog {
    /// The position of the oldest byte that is kept.
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// About the memory in use.
    pub fn cost(&self) -> u64 {
        self.cost_from(self.start)
    }

    /// About the memory in use for what follows `position`.
    pub fn cost_from(&self, position: u64) -> u64 {
        let chunks = self.chunks.len() - self.chunks.partition_point(|chunk| chunk.end <= position);
        self.end - position + (chunks * OVERHEAD) as u64
    }

    pub fn push(&mut self, source: Source, bytes: &[u8]) {
        self.end += bytes.len() as u64;
        match self.chunks.back_mut() {
            Some(last) if last.source == source && last.bytes.len() + bytes.len() <= CHUNK => {
                last.bytes.extend_from_slice(bytes);
                last.end = self.end;
            }
            _ => self.chunks.push_back(Chunk { end: self.end, source, bytes: bytes.into() }),
        }
    }

    /// Drops old output until the cost is at most `limit`, but nothing from `needed` on.
    pub fn trim(&mut self, limit: u64, needed: u64) {
        while self.cost() > limit
            && let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.end <= needed)
        {
            self.start = chunk.end;
        }
        if self.chunks.is_empty() {
            self.chunks.shrink_to_fit();
        }
    }

    /// The next run of one stream, from `position` or from the oldest byte if that is later.
    pub fn read(&self, position: u64) -> Option<(Source, &[u8])> {
        let chunk = self.chunks.get(self.chunks.partition_point(|chunk| chunk.end <= position))?;
        let wanted = usize::try_from(chunk.end - position).unwrap_or(usize::MAX);
        Some((chunk.source, &chunk.bytes[chunk.bytes.len().saturating_sub(wanted)..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_resumes_inside_a_chunk_that_grew() {
        let mut backlog = Backlog::default();
        backlog.push(Source::Stdout, b"ab");
        backlog.push(Source::Stdout, b"cd");
        backlog.push(Source::Stderr, b"e");
        assert_eq!(backlog.read(2), Some((Source::Stdout, &b"cd"[..])));
        assert_eq!(backlog.read(4), Some((Source::Stderr, &b"e"[..])));
        assert_eq!(backlog.read(5), None);
    }

    #[test]
    fn trimming_spares_what_a_reader_needs() {
        let mut backlog = Backlog::default();
        for byte in 0..4 {
            backlog.push(Source::Pty, &[byte; CHUNK]);
        }
        backlog.trim(0, CHUNK as u64 + 1);
        assert_eq!(backlog.start(), CHUNK as u64);
        assert_eq!(backlog.read(0), Some((Source::Pty, &[1; CHUNK][..])));
        backlog.trim(0, u64::MAX);
        assert_eq!((backlog.start(), backlog.cost()), (backlog.end(), 0));
    }

    #[test]
    fn tiny_alternating_writes_count_for_their_memory() {
        let mut backlog = Backlog::default();
        for source in [Source::Stdout, Source::Stderr].repeat(1000) {
            backlog.push(source, b"x");
            backlog.trim(1000, u64::MAX);
        }
        assert_eq!(backlog.chunks.len(), 1000 / (OVERHEAD + 1));
    }
}
