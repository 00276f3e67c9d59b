//! Which layers a node has, who uses them, and where they are.
//!
//! A layer is kept for as long as a record or a running operation uses it. With a repository, a
//! layer is uploaded once it is durable, and its file is a cache from then on.
//!
//! `store` has the state. Each module after it in this list adds one job, and uses only those
//! before it: `origins`, `upload`, `content`, `collect`, `prefetch`, `merge`, `space`, `open`.

mod collect;
mod content;
mod data_dir;
mod keyring;
mod merge;
mod open;
mod origins;
mod ownership;
mod pins;
mod prefetch;
mod repository;
mod space;
mod store;
mod upload;

pub use coppice_repository::Location;
pub use data_dir::DataDir;
pub use keyring::Keyring;
pub use merge::{LEAST_FREED, Merged};
pub use ownership::{Exclusive, Lock, Ownership, Standalone};
pub use pins::{Pins, Snapshot};
pub use prefetch::{Learn, Recording};
pub use repository::{Storage, open_repository};
pub use store::Store;
pub use upload::Safety;
