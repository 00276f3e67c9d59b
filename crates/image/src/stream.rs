//! The stream in which a client sends an image to a node.
//!
//! ```text
//! "CoppiceI" | version: u32 | length: u32, the blobs as JSON | length: u32, the configuration | layers
//! ```
//!
//! Numbers are little-endian. The layers come bottom first and as they are stored, so the node
//! converts them while they arrive.

use std::io::{self, Read};

use coppice_layers::LayerDir;

use crate::blob::Blob;
use crate::convert::{Step, is_stored};
use crate::error::{Error, Result};
use crate::manifest::{self, Image, MAX_DOCUMENT};
use crate::{Converted, Observer};

const MAGIC: [u8; 8] = *b"CoppiceI";
const VERSION: u32 = 1;

/// All that comes before the layers.
pub(crate) fn header(blobs: &[Blob], config: &[u8]) -> Result<Vec<u8>> {
    let blobs = serde_json::to_vec(blobs).expect("numbers and strings serialize");
    let mut header = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    for part in [&blobs, config] {
        let length = u32::try_from(part.len()).map_err(|_| manifest::too_large("the header"))?;
        header.extend(length.to_le_bytes());
        header.extend(part);
    }
    Ok(header)
}

/// Converts what [`LocalImage::export`](crate::LocalImage::export) wrote. Blocks.
///
/// Layers that exist already are still read and verified, so that a client cannot get at a layer by
/// knowing only its digest.
pub fn import(stream: impl Read, dir: &LayerDir, observer: &dyn Observer) -> Result<Converted> {
    let mut stream = Upload(stream);
    if stream.array()? != MAGIC {
        return Err(Error::invalid("the data is not an exported image"));
    }
    let version = u32::from_le_bytes(stream.array()?);
    if version != VERSION {
        let message = format!("the image stream has version {version}; this node reads {VERSION}");
        return Err(Error::Invalid(message));
    }
    let blobs: Vec<Blob> = manifest::parse("the list of layers", &stream.document()?)?;
    let image = Image::parse(&stream.document()?, blobs.len())?;

    let steps = Step::plan(blobs, &image.diff_ids);
    for step in &steps {
        observer.claim(step.id());
        let outcome = match is_stored(dir, step.id())? {
            true => step.verify(&mut stream, observer),
            false => step.convert(&mut stream, dir, observer),
        };
        outcome.map_err(|error| step.add_context(error))?;
    }
    if io::copy(&mut stream.take(1), &mut io::sink()).map_err(Error::reading)? != 0 {
        return Err(Error::invalid("the stream goes on past the image's last layer"));
    }
    let layers = steps.iter().map(Step::id).collect();
    Ok(Converted { layers, config: image.config, remote: Vec::new(), digest: None })
}

/// Marks the stream's own failures, to tell them from damage in a layer.
struct Upload<R>(R);

impl<R: Read> Upload<R> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map_err(Error::reading)?;
        Ok(bytes)
    }

    fn document(&mut self) -> Result<Vec<u8>> {
        let length = u32::from_le_bytes(self.array()?);
        if u64::from(length) > MAX_DOCUMENT {
            return Err(manifest::too_large("the header"));
        }
        let mut bytes = vec![0; length as usize];
        self.read_exact(&mut bytes).map_err(Error::reading)?;
        Ok(bytes)
    }
}

impl<R: Read> Read for Upload<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return Ok(outcome.map_err(Error::Transfer)?),
            }
        }
    }
}
