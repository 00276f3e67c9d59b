#![no_main]

use coppice_fuzz::copy_tar::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("copy_tar", &seeds()), |input: &[u8]| {
    run(input);
});
