#![no_main]

use coppice_fuzz::image_tar::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("image_tar", &seeds()), |input: &[u8]| {
    run(input);
});
