#![no_main]

use coppice_fuzz::layer::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("layer", &seeds()), |input: &[u8]| {
    run(input);
});
