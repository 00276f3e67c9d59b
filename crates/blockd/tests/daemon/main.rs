//! A real daemon on real FUSE and ublk, each test in a mount namespace of its own.

mod disks;
mod lifecycle;
mod node;
mod recovery;
mod views;
