#![no_main]

use coppice_fuzz::connect::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("connect", &seeds()), |input: &[u8]| {
    run(input);
});
