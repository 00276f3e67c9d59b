//! Gets and keeps the guest kernel, guest tools and Firecracker.
