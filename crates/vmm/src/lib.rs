//! Runs jailed microVMs on Firecracker or QEMU.
