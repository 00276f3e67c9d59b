//! Supplies what the SDKs expect and the image lacks.
//!
//! A disk is booted again after a disk-only pause, so each step writes only what is missing. None
//! is fatal: a sandbox that filled its disk must still come up.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use coppice_protocol::control::GATEWAY;

use super::TOOLS;
use super::mounts::make_directory;
use crate::accounts::{Accounts, DEFAULT_USER, read_text};
use crate::{Step, warn};

/// Sorts first, so that the image's own scripts can still add to `PATH`.
const PROFILE_PATH: &str = "/etc/profile.d/00-coppice.sh";
const PROFILE: &str = r#"# Gives back the variables that /etc/profile overwrote.
if [ -n "${COPPICE_PATH-}" ]; then export PATH="$COPPICE_PATH"; fi
if [ -n "${COPPICE_PAGER+set}" ]; then export PAGER="$COPPICE_PAGER"; fi
"#;

pub fn complete() {
    warn(make_directory("/etc").step("make /etc"));
    warn(make_directory("/run").step("make /run"));
    warn(make_tmp().step("make /tmp"));
    warn(link_shells().step("supply /bin/sh and /bin/bash"));
    warn(add_root().step("add the account root"));
    warn(keep_environment().step(format_args!("write {PROFILE_PATH}")));
    let resolver = format!("nameserver {GATEWAY}\n");
    warn(put("/etc/resolv.conf", &resolver).step("write /etc/resolv.conf"));
}

/// Adds the two files by which programs know a Docker container and its mounts. Like BuildKit's,
/// the steps of a build have neither.
pub fn add_container_files() -> io::Result<()> {
    if !Path::new("/etc/mtab").is_symlink() {
        let _ = fs::remove_file("/etc/mtab");
        symlink("/proc/mounts", "/etc/mtab")?;
    }
    if fs::symlink_metadata("/.dockerenv").is_err() {
        fs::write("/.dockerenv", "")?;
    }
    Ok(())
}

/// Whether the image has no `sh` or no `ls` of its own.
pub fn lacks_userland() -> bool {
    let has = |program| {
        let places = ["/bin", "/usr/bin", "/usr/local/bin"].iter();
        let mut found = places.flat_map(|place| Path::new(place).join(program).canonicalize());
        found.any(|path| !path.starts_with(TOOLS))
    };
    !(has("sh") && has("ls"))
}

fn make_tmp() -> io::Result<()> {
    make_directory("/tmp")?;
    if fs::metadata("/tmp")?.permissions().mode() & 0o7777 == 0o1777 {
        return Ok(());
    }
    fs::set_permissions("/tmp", Permissions::from_mode(0o1777))
}

fn link_shells() -> io::Result<()> {
    make_directory("/bin")?;
    for shell in ["sh", "bash"] {
        let link = Path::new("/bin").join(shell);
        if !link.exists() {
            let places = ["/usr/bin", "/usr/local/bin"].iter();
            let own = places.map(|place| Path::new(place).join(shell)).find(|path| path.exists());
            let _ = fs::remove_file(&link);
            symlink(own.unwrap_or_else(|| Path::new(TOOLS).join(shell)), link)?;
        }
    }
    Ok(())
}

fn add_root() -> io::Result<()> {
    let accounts = Accounts::load();
    if accounts.group_id("root").is_none() {
        append("/etc/group", "root:x:0:")?;
    }
    if !accounts.has_user("root") {
        add_login("root", 0, 0, "/root")?;
    }
    if !Path::new("/root").is_dir() {
        make_directory("/root")?;
        fs::set_permissions("/root", Permissions::from_mode(0o700))?;
    }
    Ok(())
}

pub fn add_user() -> io::Result<()> {
    let accounts = Accounts::load();
    if accounts.has_user(DEFAULT_USER) {
        return Ok(());
    }
    let id = accounts.free_id();
    let gid = match accounts.group_id(DEFAULT_USER) {
        Some(gid) => gid,
        None => append("/etc/group", &format!("{DEFAULT_USER}:x:{id}:")).map(|()| id)?,
    };
    let home = format!("/home/{DEFAULT_USER}");
    make_directory("/home")?;
    make_directory(&home)?;
    chown(&home, Some(id), Some(gid))?;
    add_login(DEFAULT_USER, id, gid, &home)
}

/// Adds an account that no password opens.
fn add_login(name: &str, uid: u32, gid: u32, home: &str) -> io::Result<()> {
    let shadowed = Path::new("/etc/shadow").exists();
    let prefix = format!("{name}:");
    if shadowed && !read_text("/etc/shadow").lines().any(|line| line.starts_with(&prefix)) {
        append("/etc/shadow", &format!("{name}:*:::::::"))?;
    }
    let password = if shadowed { "x" } else { "*" };
    append("/etc/passwd", &format!("{name}:{password}:{uid}:{gid}::{home}:/bin/bash"))
}

fn keep_environment() -> io::Result<()> {
    make_directory("/etc/profile.d")?;
    put(PROFILE_PATH, PROFILE)?;
    let profile = read_text("/etc/profile");
    if profile.contains("PATH") && !profile.contains("profile.d") {
        append("/etc/profile", &format!(". {PROFILE_PATH}"))?;
    }
    Ok(())
}

/// Makes `path` a plain file that holds `text`.
fn put(path: &str, text: &str) -> io::Result<()> {
    if Path::new(path).is_symlink() || read_text(path) != text {
        let _ = fs::remove_file(path);
        fs::write(path, text)?;
    }
    Ok(())
}

fn append(path: &str, line: &str) -> io::Result<()> {
    if !Path::new(path).is_file() {
        // It may be a dangling link, or a pipe whose opening would never return.
        let _ = fs::remove_file(path);
    }
    let old = read_text(path);
    let separator = if old.is_empty() || old.ends_with('\n') { "" } else { "\n" };
    let mut file = fs::File::options().append(true).create(true).open(path)?;
    file.write_all(format!("{separator}{line}\n").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_appended_after_an_unfinished_one() {
        let directory = tempfile::tempdir().unwrap();
        let path = format!("{}/passwd", directory.path().display());
        fs::write(&path, "a").unwrap();
        append(&path, "b").unwrap();
        append(&path, "c").unwrap();
        assert_eq!(read_text(&path), "a\nb\nc\n");
    }

    #[test]
    fn a_link_is_replaced_and_not_followed() {
        let directory = tempfile::tempdir().unwrap();
        let path = format!("{}/resolv.conf", directory.path().display());
        symlink("stub", &path).unwrap();
        put(&path, "text").unwrap();
        assert_eq!(read_text(&path), "text");
        assert!(!directory.path().join("stub").exists());
    }
}
