//! Puts the files of a `COPY` or an `ADD` into the build's VM.

use std::fs::File;
use std::io::Seek;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use coppice_machine::{Command, Shell, in_memory};
use coppice_model::{Context, Error, Result};
use coppice_recipe::{Copy, Packing, Pick, Placement, is_tar};
use coppice_tasks::blocking;

use super::Builds;
use super::copy::{Files, Spool, TOOL, open};

const UNPACK: &str = include_str!("scripts/unpack.sh");
/// Defines `own NAME`, which prints `uid:gid`, and `make PATH UID:GID`.
const HELPERS: &str = r#"
    own() {
        case $1 in *:*) ;; *[!0-9]*) set -- "$1:" ;; *) set -- "$1:$1" ;; esac
        touch /dev/.coppice/owner
        chown "$1" /dev/.coppice/owner
        stat -c %u:%g /dev/.coppice/owner
    }
    make() { [ -d "$1" ] || { make "$(dirname "$1")" "$2"; mkdir "$1"; chown "$2" "$1"; }; }
"#;

pub(super) async fn make_folder(shell: &Shell, path: &str, owner: &str) -> Result<()> {
    let script = format!(r#"{HELPERS} [ -d "$1" ] || {{ ids=$(own "$2"); make "$1" $ids; }}"#);
    let make = Command::script(&script, &[path, owner]);
    shell.output(make).await.step(format!("make {path}")).map(drop)
}

pub(super) async fn place(
    builds: &Builds,
    shell: &Shell,
    Files { copy, picks, .. }: Files,
) -> Result<()> {
    let ask = format!(r#"{HELPERS} own "$2"; [ ! -d "$1" ] || echo folder"#);
    let ask = Command::script(&ask, &[&copy.to, copy.owner.as_deref().unwrap_or("0")]);
    let answer = shell.output(ask).await.step(format!("copy to {}", copy.to))?;
    let answer = String::from_utf8_lossy(&answer);
    let ids = answer.lines().next().and_then(|ids| ids.split_once(':'));
    let ids = ids.and_then(|(uid, gid)| uid.parse().ok().zip(gid.parse().ok()));
    let chosen = ids.filter(|_| copy.owner.is_some());

    let to = Path::new(&copy.to);
    let is_folder = picks.len() > 1
        || picks.iter().any(|(pick, _)| pick.is_folder())
        || copy.keeps_parents
        || copy.to.ends_with('/')
        || answer.contains("folder");
    let (folder, rename) = match to.parent().zip(to.file_name()).filter(|_| !is_folder) {
        Some((parent, name)) => (parent.into(), Some(name.into())),
        None => (to.into(), None),
    };
    let placement =
        Placement { folder, rename, owner: if copy.stage.is_some() { chosen } else { ids } };

    // Sources are copied in their order, since a later one replaces the files of an earlier one.
    let mut plain = Vec::new();
    for (pick, may_unpack) in picks {
        let tar = if may_unpack { as_tar(builds, shell, pick.clone()).await? } else { None };
        let Some(tar) = tar else {
            plain.push(pick);
            continue;
        };
        send(builds, shell, std::mem::take(&mut plain), copy.clone(), placement.clone()).await?;
        let all = open(builds, tar).await?.at(Path::new("")).into_iter().collect();
        let inside = Placement { folder: to.into(), rename: None, owner: chosen };
        send(builds, shell, all, Copy::default(), inside).await?;
    }
    send(builds, shell, plain, copy, placement).await
}

/// The tar that a file holds, if it holds one.
async fn as_tar(builds: &Builds, shell: &Shell, pick: Pick) -> Result<Option<File>> {
    const STEP: &str = "unpack the archive";
    let scratch = builds.uploads.clone();
    let (program, mut file) = match blocking(move || pick.packing(&scratch).step(STEP)).await? {
        Some(Packing::Compressed(program, file)) => (program, file),
        Some(Packing::Tar(tar)) => return Ok(Some(tar)),
        None => return Ok(None),
    };
    // Two descriptors would share one offset, and the first command may leave its reader behind.
    let first = File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file)));
    let peek = Command::script(r#""$1" | head -c 512"#, &[program]);
    if !is_tar(&shell.output(Command { input: Some(first.step(STEP)?), ..peek }).await.step(STEP)?)
    {
        return Ok(None);
    }
    let mut tar = file.rewind().and_then(|()| Spool::new(builds)).step(STEP)?;
    let whole = Command { input: Some(file), ..Command::script(program, &[]) };
    shell.pipe(whole, |bytes| tar.add(bytes)).await.step(STEP)?;
    Ok(Some(tar.0))
}

async fn send(
    builds: &Builds,
    shell: &Shell,
    picks: Vec<Pick>,
    copy: Copy,
    placement: Placement,
) -> Result<()> {
    if picks.is_empty() {
        return Ok(());
    }
    let (folder, (uid, gid)) = (placement.folder.clone(), placement.owner.unwrap_or_default());
    let (text, step) = (folder.to_string_lossy(), format!("copy to {}", folder.display()));
    let run = async |script: &str, args: &[&str], mut input: File| {
        input.rewind().step(&step)?;
        let command = Command { input: Some(input), ..Command::script(script, args) };
        shell.output(command).await.step(&step).map(drop)
    };
    let (tar, xattrs) = (Spool::new(builds).step(&step)?.0, Spool::new(builds).step(&step)?.0);
    let write = move || {
        let written = Pick::write(&picks, &copy, &placement, &tar, &xattrs);
        Ok::<_, Error>((written.step("pack the files")?, tar, xattrs))
    };
    let (written, tar, xattrs) = blocking(write).await?;

    // `tar` makes the folders that it has no entry for, but gives them to root.
    let parents = written.parents.into_iter().filter(|_| (uid, gid) != (0, 0));
    let line = |path: PathBuf| [folder.join(path).as_os_str().as_bytes(), b"\0"].concat();
    let list: Vec<_> = [PathBuf::new()].into_iter().chain(parents).flat_map(line).collect();
    let make = format!(r#"{HELPERS} while IFS= read -rd '' path; do make "$path" "$1"; done"#);
    run(&make, &[&format!("{uid}:{gid}")], in_memory(&list).step(&step)?).await?;
    run(UNPACK, &[&text, if written.links_bin { "link" } else { "" }], tar).await?;
    if xattrs.metadata().step(&step)?.len() > 0 {
        run(TOOL, &["set-xattrs", &text], xattrs).await?;
    }
    Ok(())
}
