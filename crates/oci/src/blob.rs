//! Reading a layer's bytes: length, digests, compression and the bound on what they unpack to.

use std::cell::Cell;
use std::io::{self, BufReader, Read};

use serde::{Deserialize, Serialize};

use crate::digest::{Digest, Hashing};
use crate::error::{Error, Result};

/// The most bytes that an image may unpack to, holes in sparse files included.
pub const MAX_UNPACKED: u64 = 256 << 30;
const BUFFER: usize = 128 << 10;

/// A layer as it is stored and sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Blob {
    pub size: u64,
    /// Not every source names one. The diff ID is checked in any case.
    pub digest: Option<Digest>,
}

impl Blob {
    /// Takes exactly this blob from `source` and lets `consume` read it uncompressed. Returns the
    /// digest of the uncompressed bytes.
    pub fn read(
        self,
        source: impl Read,
        budget: &Budget,
        consume: impl FnOnce(&mut dyn Read) -> Result<()>,
    ) -> Result<Digest> {
        if self.size > MAX_UNPACKED {
            return Err(Budget::exceeded());
        }
        let mut stored = Hashing::new(Exact { inner: source, left: self.size });
        let mut unpacked = Hashing::new(Charged { inner: decompress(&mut stored)?, budget });
        consume(&mut BufReader::with_capacity(BUFFER, &mut unpacked))?;
        let diff_id = unpacked.finish()?;
        let actual = stored.finish()?;
        self.digest.map_or(Ok(()), |digest| digest.verify("the layer", actual))?;
        Ok(diff_id)
    }
}

/// Media types are often wrong about compression, so the content decides.
fn decompress<'a>(mut source: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source.by_ref().take(10).read_to_end(&mut magic).map_err(Error::reading)?;
    let whole = BufReader::with_capacity(BUFFER, io::Cursor::new(magic.clone()).chain(source));
    match magic[..] {
        [0x1f, 0x8b, 0x08, ..] => Ok(Box::new(flate2::bufread::MultiGzDecoder::new(whole))),
        // A zstd stream can begin with a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Ok(Box::new(zstd::Decoder::with_buffer(whole).map_err(Error::reading)?))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..]
        | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => {
            Err(Error::invalid("xz and bzip2 layers are not supported; use gzip or zstd"))
        }
        _ if magic.starts_with(b"LSMT\0\x01\x02") || magic.starts_with(b"ZFile\0\x01") => {
            Err(Error::Overlaybd)
        }
        _ => Ok(Box::new(whole)),
    }
}

/// What is left of [`MAX_UNPACKED`].
pub struct Budget(Cell<u64>);

impl Budget {
    pub fn after(used: u64) -> Self {
        Self(Cell::new(MAX_UNPACKED.saturating_sub(used)))
    }

    /// Fails if `bytes` could not be charged.
    pub fn check(&self, bytes: u64) -> Result<()> {
        if bytes <= self.0.get() { Ok(()) } else { Err(Self::exceeded()) }
    }

    pub fn charge(&self, bytes: u64) -> Result<()> {
        self.check(bytes).map(|()| self.0.update(|left| left - bytes))
    }

    pub fn exceeded() -> Error {
        Error::invalid(format!("the image unpacks to more than {} GiB", MAX_UNPACKED >> 30))
    }
}

struct Charged<'a, R> {
    inner: R,
    budget: &'a Budget,
}

impl<R: Read> Read for Charged<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.budget.charge(length as u64)?;
        Ok(length)
    }
}

/// Reads `left` bytes, and fails if there are fewer.
pub struct Exact<R> {
    pub inner: R,
    pub left: u64,
}

impl<R: Read> Read for Exact<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 || buffer.is_empty() {
            return Ok(0);
        }
        match self.inner.by_ref().take(self.left).read(buffer)? {
            0 => Err(Error::Truncated.into()),
            length => {
                self.left -= length as u64;
                Ok(length)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_blob_cannot_unpack_past_the_budget() {
        let packed = zstd::encode_all(&[0; 1 << 20][..], 1).unwrap();
        let blob = Blob { size: packed.len() as u64, digest: None };
        let read = |left| blob.read(&packed[..], &Budget::after(MAX_UNPACKED - left), |_| Ok(()));
        assert_eq!(read(1 << 20).unwrap(), Digest::of([0; 1 << 20]));
        assert!(read((1 << 20) - 1).unwrap_err().to_string().contains("more than 256 GiB"));
    }
}
