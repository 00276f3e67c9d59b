//! Puts the stand-in VMM into `OUT_DIR`, as a static program for the crate to embed.

use std::env::var;
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../stand-in/src");
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args(["--edition=2024", "--crate-name=stand_in", "../stand-in/src/main.rs"]);
    rustc.args([
        "-Copt-level=s",
        "-Cpanic=abort",
        "-Cstrip=symbols",
        "-Ctarget-feature=+crt-static",
    ]);
    rustc.args(["--target", &var("TARGET")?, "--out-dir", &var("OUT_DIR")?]);
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let status = rustc.status()?;
    status.success().then_some(()).ok_or(format!("building the stand-in failed: {status}").into())
}
