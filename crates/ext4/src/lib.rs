//! Makes, edits and grows ext4 file systems without mounting them.
//!
//! An [`Editor`] turns one state of a disk into the next. File data goes straight to the [`Disk`];
//! metadata is loaded on demand, changed in memory, and written at the end where it differs. No
//! block is written twice.
//!
//! The output depends only on the previous state and the calls made: no clock, no randomness, no
//! host. Stored layers rely on that, so a change to the bytes written needs a new [`VERSION`].
//!
//! The editor opens only file systems that it made and that no kernel has written to since.

mod blocks;
mod directory;
mod editor;
mod error;
mod extent;
mod groups;
mod inode;
mod layout;
mod path;
mod superblock;
mod volume;
mod xattr;

pub use blocks::Disk;
pub use editor::{Editor, Node};
pub use error::Error;
pub use inode::{Attributes, Time};
pub use layout::MAX_INODES;
pub use path::Path;
pub use superblock::is_editable;

/// Changes whenever the same calls would produce different bytes.
pub const VERSION: u32 = 1;
