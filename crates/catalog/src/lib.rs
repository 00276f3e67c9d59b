//! Durable records of sandboxes and snapshots.
