//! All that depends on the processor's architecture.

pub(crate) use imp::*;

#[cfg(target_arch = "x86_64")]
mod imp {
    use std::ops::Range;
    use std::time::{Duration, Instant};

    pub const AUDIT_ARCH: u32 = 0xc000_003e;
    /// Old system calls that newer architectures have only in their `*at` and `p*` forms.
    pub const EXTRA_SYSCALLS: &[libc::c_long] = &[
        libc::SYS_access,
        libc::SYS_arch_prctl,
        libc::SYS_dup2,
        libc::SYS_epoll_wait,
        libc::SYS_fadvise64,
        libc::SYS_open,
        libc::SYS_pipe,
        libc::SYS_poll,
        libc::SYS_readlink,
        libc::SYS_stat,
        libc::SYS_unlink,
    ];

    /// The `/proc/cpuinfo` keys that tell one model from another, and the key of its features.
    pub const CPU_MODEL_KEYS: &[&str] = &["vendor_id", "cpu family", "model"];
    pub const CPU_FEATURES_KEY: &str = "flags";
    /// Prefixes of the features that a running program may have come to rely on.
    pub const CPU_FEATURES: &[&str] = &["sse", "avx", "amx", "aes", "sha", "bmi", "fma", "xsave"];
    /// One of these features marks hardware virtualisation.
    pub const VIRTUALISATION: &[&str] = &["vmx", "svm"];

    /// Where in guest memory Firecracker keeps its VMGenID and vmclock, which a load rewrites.
    pub const FIRECRACKER_MEMORY: Range<u64> = 0x9_f000..0xe_0000;
    /// The offsets in the memory file at which a gap for devices makes it begin another mapping.
    pub const FIRECRACKER_GAPS: &[u64] = &[3 << 30, 255 << 30];
    pub const FIRECRACKER_READS: &[&str] = &[];
    /// With KVM's asynchronous page faults, a guest's task sleeps until the host has read its page.
    /// A snapshot does not hold the host's side of that, and Firecracker's users have seen such
    /// tasks hang after a restore. Without them the vCPU waits instead.
    pub const FIRECRACKER_KERNEL_ARGS: &str = "console=ttyS0 reboot=k pci=off no-kvmapf \
        i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd";

    pub fn has_cpuid_leaf_7_1() -> bool {
        std::arch::x86_64::__cpuid_count(7, 0).eax > 0
    }

    pub const QEMU: &str = "qemu-system-x86_64";
    pub const QEMU_MACHINE: &str = "microvm,pit=on,pic=on,rtc=on";
    /// Five-level paging and byte-wise `rep movs` are slow to emulate.
    pub const QEMU_CPU: &str = "max,la57=off,erms=off,fsrm=off";

    /// An emulated guest reads the host's time-stamp counter and cannot calibrate it, so it is
    /// told the rate. This blocks for a moment.
    pub fn qemu_kernel_args() -> String {
        let sample = || {
            let read = || {
                // SAFETY: RDTSC exists on every x86-64 processor and touches no memory.
                let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
                let (before, now) = (ticks(), Instant::now());
                (ticks().wrapping_sub(before), before, now)
            };
            // The tightest of a few readings is one that was not interrupted.
            (0..8).map(|_| read()).fold(read(), Ord::min)
        };
        let (_, first, start) = sample();
        // Each reading is good to a few nanoseconds, so this gives the rate to a millionth.
        std::thread::sleep(Duration::from_millis(5));
        let (_, last, end) = sample();
        let khz = u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos();
        // QEMU 7.2 gets the flags of `cmpxchg16b` wrong, and the kernel's allocator then corrupts
        // its lists. Programs still see the feature in CPUID, since x86-64-v2 needs it.
        format!(
            "console=ttyS0 reboot=t tsc=reliable tsc_early_khz={khz} no_timer_check clearcpuid=cx16"
        )
    }
}

#[cfg(target_arch = "aarch64")]
mod imp {
    use std::ops::Range;

    pub const AUDIT_ARCH: u32 = 0xc000_00b7;
    pub const EXTRA_SYSCALLS: &[libc::c_long] = &[];

    pub const CPU_MODEL_KEYS: &[&str] = &["CPU implementer", "CPU variant", "CPU part"];
    pub const CPU_FEATURES_KEY: &str = "Features";
    pub const CPU_FEATURES: &[&str] = &["asimd", "sve", "sme", "aes", "sha", "atomics", "pac"];
    pub const VIRTUALISATION: &[&str] = &[];

    pub const FIRECRACKER_MEMORY: Range<u64> = 0..0x20_0000;
    pub const FIRECRACKER_GAPS: &[u64] = &[254 << 30];
    pub const FIRECRACKER_READS: &[&str] = &["/sys/devices/system/cpu"];
    pub const FIRECRACKER_KERNEL_ARGS: &str = "console=ttyS0 reboot=k pci=off";

    pub fn has_cpuid_leaf_7_1() -> bool {
        false
    }

    pub const QEMU: &str = "qemu-system-aarch64";
    pub const QEMU_MACHINE: &str = "virt,gic-version=3";
    pub const QEMU_CPU: &str = "neoverse-n1";

    pub fn qemu_kernel_args() -> String {
        "console=ttyAMA0".to_owned()
    }
}
