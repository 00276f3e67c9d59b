#![no_main]

use coppice_fuzz::image_layer::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("image_layer", &seeds()), |input: &[u8]| {
    run(input);
});
