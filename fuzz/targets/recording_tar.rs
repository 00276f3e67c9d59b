#![no_main]

use coppice_fuzz::recording_tar::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("recording_tar", &seeds()), |input: &[u8]| {
    run(input);
});
