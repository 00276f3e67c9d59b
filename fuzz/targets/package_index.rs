#![no_main]

use coppice_fuzz::package_index::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("package_index", &seeds()), |input: &[u8]| {
    run(input);
});
