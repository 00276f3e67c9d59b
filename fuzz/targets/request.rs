#![no_main]

use coppice_fuzz::request::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("request", &seeds()), |input: &[u8]| {
    run(input);
});
