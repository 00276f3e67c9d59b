//! The overlaybd layer format: read, write, stack, seal and merge.
