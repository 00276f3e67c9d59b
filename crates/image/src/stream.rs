//! Converts the image in a client's [stream](coppice_oci::stream).

use std::io::{self, Read};

use coppice_layers::LayerDir;
use coppice_oci::stream::{MAGIC, VERSION};

use crate::blob::Blob;
use crate::convert::{Step, is_stored};
use crate::error::{Error, Result};
use crate::manifest::{self, Image, MAX_DOCUMENT};
use crate::{Converted, Observer};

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
