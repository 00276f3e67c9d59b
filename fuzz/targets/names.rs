#![no_main]

use coppice_fuzz::names::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("names", &seeds()), |input: &[u8]| {
    run(input);
});
