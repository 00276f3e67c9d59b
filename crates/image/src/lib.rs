//! Turns OCI images into disk layers.
