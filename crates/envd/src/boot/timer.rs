//! The PC's old interval timer, which an emulator keeps running from power-on, 36 edges a second.

use std::arch::asm;

use crate::accounts::read_text;

const COUNTER: u16 = 0x40;
const MODE: u16 = 0x43;
/// Counter 0, both bytes, count down once.
const ONCE: u8 = 0x30;

/// Stops it, if the node wants a quiet guest and the kernel has a better timer.
pub fn stop_unused() {
    let ticker = read_text("sys/devices/system/clockevents/clockevent0/current_device");
    if std::env::var_os("COPPICE_QUIET").is_none() || !ticker.starts_with("lapic") {
        return;
    }
    // SAFETY: the ports are written only once the kernel has opened them to this thread. They
    // belong to a timer that it does not use, and lead to no memory.
    unsafe {
        if libc::ioperm(COUNTER.into(), 4, 1) == 0 {
            for (port, value) in [(MODE, ONCE), (COUNTER, 1), (COUNTER, 0)] {
                asm!("out dx, al", in("dx") port, in("al") value, options(nomem, nostack));
            }
            libc::ioperm(COUNTER.into(), 4, 0);
        }
    }
}
