//! Serves layer stacks to VMMs, as ublk devices or FUSE files.
