//! Puts the dashboard's npm dependencies into `OUT_DIR`, for the crate to embed.
//!
//! npm checks them against the hashes in `package-lock.json`, and runs none of their scripts.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    for name in ["package.json", "package-lock.json"] {
        let source = Path::new("dashboard").join(name);
        println!("cargo::rerun-if-changed={}", source.display());
        fs::copy(source, out_dir.join(name))?;
    }
    let status = Command::new("npm")
        .args(["ci", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund"])
        .current_dir(&out_dir)
        .status()
        .map_err(|e| format!("cannot run npm, which fetches the dashboard's terminal: {e}"))?;
    if !status.success() {
        return Err(format!("fetching the dashboard's terminal with npm failed: {status}").into());
    }
    Ok(())
}
