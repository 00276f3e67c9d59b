#![no_main]

use coppice_fuzz::writable_log::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("writable_log", &seeds()), |input: &[u8]| {
    run(input);
});
