//! Puts a static envd into `OUT_DIR`, for the crate to embed.
//!
//! envd is linked differently from the rest of the workspace, so it takes a cargo run of its own.
//! `COPPICE_ENVD` names a ready-made binary to use instead.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-env-changed=COPPICE_ENVD");
    let envd = match env::var_os("COPPICE_ENVD").filter(|path| !path.is_empty()) {
        Some(path) => {
            println!("cargo::rerun-if-changed={}", path.display());
            path.into()
        }
        None => build(&out_dir)?,
    };
    let bytes = fs::read(&envd).map_err(|e| format!("cannot read {}: {e}", envd.display()))?;
    Ok(fs::write(out_dir.join("envd"), bytes)?)
}

fn build(out_dir: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
    for input in ["crates/diff", "crates/envd", "crates/protocol", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    // OUT_DIR is <target dir>/<profile>/build/<unit>/out. Going up lets check, clippy and build,
    // which are different units, share the work.
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(out_dir).join("envd");
    let target = env::var("TARGET")?;
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--release", "--locked", "--package", "coppice-envd", "--target", &target])
        .current_dir(&workspace)
        .env("CARGO_TARGET_DIR", &target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_PROFILE_RELEASE_STRIP", "symbols")
        // This form outranks RUSTFLAGS and every configuration file.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WRAPPER")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CLIPPY_ARGS")
        .status()?;
    if !status.success() {
        return Err(format!("building envd failed: {status}").into());
    }
    Ok(target_dir.join(target).join("release/coppice-envd"))
}
