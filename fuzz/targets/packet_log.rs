#![no_main]

use coppice_fuzz::packet_log::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("packet_log", &seeds()), |input: &[u8]| {
    run(input);
});
