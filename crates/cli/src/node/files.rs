//! The one-line files of a data folder, such as its API key.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_model::ids::secret;
use coppice_store::DataDir;

pub const KEY_VARIABLE: &str = "COPPICE_API_KEY";

/// `COPPICE_API_KEY`, or else the folder's key, which is made if there is none.
pub fn own_key(data_dir: &Path) -> Result<String> {
    let key = match std::env::var(KEY_VARIABLE) {
        Ok(key) => key,
        Err(_) => {
            if !data_dir.join(DataDir::KEY_FILE).exists() {
                write_line(data_dir, DataDir::KEY_FILE, &secret())?;
            }
            std::fs::read_to_string(data_dir.join(DataDir::KEY_FILE))
                .context("cannot read the API key")?
        }
    };
    let key = key.trim();
    let usable = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        usable,
        "the API key ({KEY_VARIABLE}, or the file `{}`) must be one word of ASCII",
        DataDir::KEY_FILE
    );
    Ok(key.to_owned())
}

/// Replaces a file atomically and durably, with mode 0600. A node must start on a full disk, so
/// a file that holds the line already is left alone.
pub fn write_line(dir: &Path, name: &str, line: &str) -> Result<()> {
    let path = dir.join(name);
    if std::fs::read_to_string(&path).is_ok_and(|old| old.trim_end() == line) {
        return Ok(());
    }
    DataDir::replace_file(&path, format!("{line}\n").as_bytes())
        .with_context(|| format!("cannot write {}", path.display()))
}
