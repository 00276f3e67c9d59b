#![no_main]

use coppice_fuzz::greeting::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("greeting", &seeds()), |input: &[u8]| {
    run(input);
});
