//! The system calls that a jailed VMM may make.
//!
//! The filter is in force before the VMM's first instruction, under whatever narrower filter the
//! VMM adds itself. Other calls fail with `ENOSYS`, which libraries take as a cue to fall back.

use libc::{c_long, sock_filter};

use crate::arch;

#[rustfmt::skip]
const ALLOWED: &[c_long] = { use libc::*; &[
    // Those that a running VM makes all the time.
    SYS_ioctl, SYS_futex, SYS_read, SYS_write, SYS_ppoll, SYS_epoll_pwait, SYS_readv, SYS_writev,
    SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_lseek, SYS_fsync, SYS_fdatasync,
    // Memory.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_mincore, SYS_msync,
    SYS_membarrier, SYS_memfd_create,
    // Files, of which the jail has few.
    SYS_openat, SYS_close, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_statfs,
    SYS_faccessat, SYS_readlinkat, SYS_getdents64, SYS_getcwd, SYS_fcntl, SYS_ftruncate,
    SYS_unlinkat, SYS_dup, SYS_dup3, SYS_pipe2,
    // Events and time.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_eventfd2, SYS_signalfd4, SYS_timerfd_create,
    SYS_timerfd_settime, SYS_timerfd_gettime, SYS_clock_gettime, SYS_clock_getres,
    SYS_clock_nanosleep, SYS_nanosleep, SYS_gettimeofday, SYS_restart_syscall,
    // The control socket.
    SYS_bind, SYS_listen, SYS_accept, SYS_accept4, SYS_getsockname, SYS_getpeername,
    SYS_getsockopt, SYS_setsockopt, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg,
    SYS_shutdown,
    // Threads and signals.
    SYS_execve, SYS_exit, SYS_exit_group, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn,
    SYS_rt_sigpending, SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_tgkill, SYS_tkill, SYS_rseq,
    SYS_set_robust_list, SYS_set_tid_address, SYS_sched_yield, SYS_sched_getaffinity, SYS_prctl,
    SYS_seccomp, SYS_prlimit64, SYS_getrusage, SYS_getrandom, SYS_uname, SYS_sysinfo, SYS_getpid,
    SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid,
]};

const GROUP: u8 = 12;

/// Offsets in `struct seccomp_data`; of an argument, its low half on a little-endian machine.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;
const SECOND_ARGUMENT: u32 = 24;
const THIRD_ARGUMENT: u32 = 32;

fn load(offset: u32) -> sock_filter {
    sock_filter { code: 0x20, jt: 0, jf: 0, k: offset }
}

fn jump_if_equal(k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: 0x15, jt, jf, k }
}

fn jump_if_above(k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: 0x25, jt, jf, k }
}

fn jump_if_set(k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: 0x45, jt, jf, k }
}

fn verdict(k: u32) -> sock_filter {
    sock_filter { code: 0x06, jt: 0, jf: 0, k }
}

/// Builds the filter.
///
/// With `memory_on_stdin`, `openat` with flags of exactly `O_RDWR` returns 0 without running, which
/// the caller takes for a descriptor: its standard input. QEMU before 8.2 opens its memory file
/// like that, and (given a tap device) nothing else, although a private mapping needs only read access. This hands it
/// a read-only descriptor instead, so no VMM can write to memory that other sandboxes share.
/// `fallocate` on that descriptor succeeds without running, too. QEMU would punch a hole in the file
/// for each page of the balloon, and frees its private copy only after that has worked.
pub(crate) fn filter(memory_on_stdin: bool) -> Vec<sock_filter> {
    let allow = verdict(libc::SECCOMP_RET_ALLOW);
    let deny = verdict(libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned());
    let number = |call: c_long| u32::try_from(call).expect("system call numbers are small");
    let by_argument = |call, offset, test, matched, otherwise| {
        [jump_if_equal(number(call), 0, 4), load(offset), test, matched, otherwise]
    };

    let mut program = vec![load(ARCH), jump_if_equal(arch::AUDIT_ARCH, 1, 0), deny, load(NUMBER)];
    if memory_on_stdin {
        let test = jump_if_equal(libc::O_RDWR.cast_unsigned(), 0, 1);
        let zero = verdict(libc::SECCOMP_RET_ERRNO);
        program.extend(by_argument(libc::SYS_openat, THIRD_ARGUMENT, test, zero, allow));
        let stdin = jump_if_equal(0, 0, 1);
        program.extend(by_argument(libc::SYS_fallocate, FIRST_ARGUMENT, stdin, zero, load(NUMBER)));
        // QEMU would catch these and exit with status 0, as it does when its guest powers off.
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
            let (call, test) =
                (libc::SYS_rt_sigaction, jump_if_equal(signal.cast_unsigned(), 0, 1));
            program.extend(by_argument(call, FIRST_ARGUMENT, test, zero, load(NUMBER)));
        }
    }
    // Holes are how a guest's discards reach its disk. Other modes could fill the host's.
    let punch = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE).cast_unsigned();
    let hole = jump_if_equal(punch, 0, 1);
    program.extend(by_argument(libc::SYS_fallocate, SECOND_ARGUMENT, hole, allow, deny));
    // Threads but no processes, so that nothing outlives the VMM under its uid.
    let thread = jump_if_set(libc::CLONE_THREAD.cast_unsigned(), 0, 1);
    program.extend(by_argument(libc::SYS_clone, FIRST_ARGUMENT, thread, allow, deny));
    let unix = jump_if_equal(libc::AF_UNIX.cast_unsigned(), 0, 1);
    program.extend(by_argument(libc::SYS_socket, FIRST_ARGUMENT, unix, allow, deny));

    // The kernel runs a new filter once for every system call, with interrupts off, and caches the
    // verdicts. Groups that can be skipped whole make that several times quicker.
    let mut calls: Vec<_> =
        ALLOWED.iter().chain(arch::EXTRA_SYSCALLS).copied().map(number).collect();
    calls.sort_unstable();
    for group in calls.chunks(GROUP.into()) {
        let len = u8::try_from(group.len()).unwrap_or(GROUP);
        program.push(jump_if_above(group[group.len() - 1], len + 2, 0));
        program.extend(
            group
                .iter()
                .zip((1..=len).rev())
                .map(|(&call, to_allow)| jump_if_equal(call, to_allow, 0)),
        );
        program.extend([deny, allow]);
    }
    program.push(deny);
    program
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on a call whose arguments are all 0.
    fn run(program: &[sock_filter], call: u32) -> u32 {
        let (mut next, mut value) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[next];
            next += 1;
            let jump = |holds| usize::from(if holds { jt } else { jf });
            match code {
                0x06 => return k,
                0x20 if k == ARCH => value = arch::AUDIT_ARCH,
                0x20 => value = if k == NUMBER { call } else { 0 },
                0x15 => next += jump(value == k),
                0x25 => next += jump(value > k),
                _ => next += jump(value & k != 0),
            }
        }
    }

    #[test]
    fn it_allows_the_listed_calls_and_no_other() {
        let (program, listed) = (filter(false), [ALLOWED, arch::EXTRA_SYSCALLS].concat());
        for call in (0..1024).chain([0x4000_0001, u32::MAX]) {
            let is_allowed = run(&program, call) == libc::SECCOMP_RET_ALLOW;
            assert_eq!(is_allowed, listed.contains(&call.into()), "system call {call}");
        }
    }
}
