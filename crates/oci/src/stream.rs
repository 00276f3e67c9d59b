//! The stream in which a client sends an image to a node.
//!
//! ```text
//! "CoppiceI" | version: u32 | length: u32, the blobs as JSON | length: u32, the configuration | layers
//! ```
//!
//! Numbers are little-endian. The layers come bottom first and as they are stored, so the node
//! converts them while they arrive.

use crate::blob::Blob;
use crate::error::Result;
use crate::manifest;

pub const MAGIC: [u8; 8] = *b"CoppiceI";
pub const VERSION: u32 = 1;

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
