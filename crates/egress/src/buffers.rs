//! Large buffers that a node lends to whoever reads a stored body.
//!
//! Each piece of a body costs a trip to another thread, so large pieces are faster. But a guest that
//! reads slowly holds its piece, so there are only a few, and other readers get small ones.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::content::PIECE;

const LARGE: usize = 1 << 20;
const COUNT: usize = 16;

/// Those that are free. Each is empty until it is first used.
#[derive(Clone)]
pub(crate) struct Buffers(Arc<Mutex<Vec<Vec<u8>>>>);

impl Default for Buffers {
    fn default() -> Self {
        Self(Arc::new(vec![Vec::new(); COUNT].into()))
    }
}

impl Buffers {
    /// It has at most `wanted` bytes, which may be another reader's until they are overwritten.
    pub(crate) fn lend(&self, wanted: u64) -> Buffer {
        let lent = if wanted > PIECE { self.0.lock().pop() } else { None };
        let (owner, most) = match lent {
            Some(_) => (Some(self.clone()), LARGE as u64),
            None => (None, PIECE),
        };
        let mut bytes = lent.unwrap_or_default();
        bytes.resize(usize::try_from(wanted.min(most)).unwrap_or(LARGE), 0);
        Buffer { bytes, owner }
    }
}

pub(crate) struct Buffer {
    pub(crate) bytes: Vec<u8>,
    owner: Option<Buffers>,
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(Buffers(free)) = &self.owner {
            free.lock().push(std::mem::take(&mut self.bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_that_stall_hold_only_a_few_large_buffers() {
        let buffers = Buffers::default();
        let mut held: Vec<_> = (0..=COUNT).map(|_| buffers.lend(u64::MAX)).collect();
        assert_eq!([COUNT - 1, COUNT].map(|at| held[at].bytes.len() as u64), [1 << 20, PIECE]);
        held.remove(0);
        assert_eq!(buffers.lend(PIECE + 1).bytes.len() as u64, PIECE + 1);
    }
}
