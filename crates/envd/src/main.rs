//! The init and daemon of a guest.

fn main() {}
