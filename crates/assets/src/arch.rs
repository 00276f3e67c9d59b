//! Everything here that depends on the processor architecture.

pub struct Arch {
    /// As `uname -m` and Firecracker's releases spell it.
    pub name: &'static str,
    pub debian: &'static str,
    pub kernel: KernelFormat,
    /// Of the archive of [`crate::firecracker::VERSION`].
    pub firecracker_sha256: &'static str,
}

/// The form of kernel that both engines boot directly.
#[derive(Clone, Copy)]
pub enum KernelFormat {
    X86Elf,
    Arm64Image,
}

const X86_64: Arch = Arch {
    name: "x86_64",
    debian: "amd64",
    kernel: KernelFormat::X86Elf,
    firecracker_sha256: "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
};

const AARCH64: Arch = Arch {
    name: "aarch64",
    debian: "arm64",
    kernel: KernelFormat::Arm64Image,
    firecracker_sha256: "8d0e69f6d6f9a1724551f607f18504052c16c1828ee3d4d7b6e6c73380871e0e",
};

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("Coppice runs on x86-64 and aarch64");

pub const HOST: Arch = if cfg!(target_arch = "aarch64") { AARCH64 } else { X86_64 };
