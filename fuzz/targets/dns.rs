#![no_main]

use coppice_fuzz::dns::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("dns", &seeds()), |input: &[u8]| {
    run(input);
});
