//! Makes a seed decide all that happens: the wall clock follows Tokio's paused one, the kernel's
//! random bytes are seeded, and blocking work runs in lockstep.
//!
//! The three functions below take the place of the C library's in this program, so the product
//! needs no clock or generator to be passed around.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;

/// When every history begins, since the Unix epoch.
const EPOCH: Duration = Duration::from_secs(1_800_000_000);

static RANDOM: Mutex<Option<fastrand::Rng>> = Mutex::new(None);
/// The simulated time in microseconds, as the runtime's thread last read it. It is 0 outside a history.
static LATEST: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static BEGAN: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// It must be called before anything has asked for random bytes, as the first `HashMap` does.
pub fn runtime(seed: u64) -> Runtime {
    *RANDOM.lock() = Some(fastrand::Rng::with_seed(!seed));
    fastrand::seed(seed);
    coppice_supervise::IN_LOCKSTEP.store(true, Relaxed);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { BEGAN.set(Some(Instant::now())) });
    runtime
}

/// The simulated time, which other threads see from here on too.
pub fn wall_clock() -> Option<Duration> {
    if let Some(began) = BEGAN.get() {
        LATEST.store((EPOCH + began.elapsed()).as_micros().try_into().unwrap(), Relaxed);
    }
    Some(Duration::from_micros(LATEST.load(Relaxed))).filter(|time| !time.is_zero())
}

// SAFETY: it has the name, the signature and the contract of the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(
    clock: libc::clockid_t,
    time: *mut libc::timespec,
) -> libc::c_int {
    let Some(now) = (clock == libc::CLOCK_REALTIME).then(wall_clock).flatten() else {
        // SAFETY: the caller's arguments go to the system call that the C library would make.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) }.try_into().unwrap();
    };
    let now =
        libc::timespec { tv_sec: now.as_secs().cast_signed(), tv_nsec: now.subsec_nanos().into() };
    // SAFETY: the caller passes a place for one value.
    unsafe { time.write(now) };
    0
}

// SAFETY: as above. SQLite reads the time with it, and only within a history.
#[unsafe(no_mangle)]
unsafe extern "C" fn gettimeofday(time: *mut libc::timeval, _: *mut libc::c_void) -> libc::c_int {
    let now = wall_clock().unwrap_or(EPOCH);
    let now =
        libc::timeval { tv_sec: now.as_secs().cast_signed(), tv_usec: now.subsec_micros().into() };
    // SAFETY: the caller passes a place for one value.
    unsafe { time.write(now) };
    0
}

// SAFETY: as above.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(bytes: *mut u8, len: usize, flags: libc::c_uint) -> isize {
    let Some(random) = &mut *RANDOM.lock() else {
        // SAFETY: the caller's arguments go to the system call that the C library would make.
        return unsafe { libc::syscall(libc::SYS_getrandom, bytes, len, flags) }
            .try_into()
            .unwrap();
    };
    for index in 0..len {
        // SAFETY: the caller passes room for `len` bytes.
        unsafe { bytes.add(index).write(random.u8(..)) };
    }
    len.cast_signed()
}
