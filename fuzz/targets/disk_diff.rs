#![no_main]

use coppice_fuzz::disk_diff::{run, seeds};

libfuzzer_sys::fuzz_target!(init: corpus::write("disk_diff", &seeds()), |input: &[u8]| {
    run(input);
});
