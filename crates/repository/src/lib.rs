//! Where layers live: a [`Repository`] that has them whole, and a [`Cache`] of their chunks.
//!
//! The cache is the node's layer folder itself. A layer that is safe elsewhere keeps its file, which
//! may then have holes: readers ask for those to be filled, and eviction punches new ones.
//! `docs/storage.md` gives the stored formats.

mod cache;
mod ledger;
mod location;
mod profile;
mod repository;
mod trace;
mod transfer;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_layers::LayerId;

pub use cache::{Cache, Limits};
pub use location::Location;
pub use repository::{Object, Repository};
pub use trace::{Recording, Trace};

/// The bytes of a layer's file, somewhere else.
#[async_trait]
pub trait Blob: Send + Sync {
    /// `NotFound` is final. After any other error the read is tried again.
    async fn read(&self, bytes: Range<u64>) -> io::Result<Bytes>;
    /// Some of what it gave was damaged.
    fn note_damage(&self) {}
}

/// What a cache needs to know of the node around it.
#[async_trait]
pub trait Owner: Send + Sync {
    /// The size of a layer's file and where to read it, or `NotFound`.
    async fn find(&self, layer: LayerId) -> io::Result<(u64, Arc<dyn Blob>)>;
    /// The chunks that guests have read since this was last asked.
    async fn touched(&self) -> Vec<(LayerId, Vec<u64>)>;
    /// Removes a file that is all holes, and has the cache forget it, unless it is in use.
    fn release(&self, layer: LayerId);
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    coppice_supervise::unblock(work).await?
}
