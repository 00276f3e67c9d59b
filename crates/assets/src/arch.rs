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
    firecracker_sha256: "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
};

const AARCH64: Arch = Arch {
    name: "aarch64",
    debian: "arm64",
    kernel: KernelFormat::Arm64Image,
    firecracker_sha256: "e351ebe4f7a16b5873bbd51005d2e6767103cff4d5ebc829df2d3f95a93e2256",
};

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("Coppice runs on x86-64 and aarch64");

pub const HOST: Arch = if cfg!(target_arch = "aarch64") { AARCH64 } else { X86_64 };
