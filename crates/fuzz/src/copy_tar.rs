//! Whatever a build's upload holds, the tar that a `COPY` makes of it stays in its folder.

use std::io::{Seek, Write};
use std::path::{Component, Path};

use coppice_recipe::{Archive, Copy, Pick, Placement};

use crate::tars;

pub fn run(input: &[u8]) -> bool {
    let mut upload = tempfile::tempfile().expect("a temporary file");
    upload.write_all(&tars::with_checksums(input)).expect("a write");
    let Ok(archive) = Archive::open(upload, &std::env::temp_dir()) else { return false };
    let select = |pattern| archive.select(pattern).expect("a valid pattern");
    let picks = [".", "l", "*/*"].map(select).concat();
    for pick in &picks {
        pick.digest().expect("content within the upload");
        let _ = pick.packing(&std::env::temp_dir());
    }

    let mut copied = tempfile::tempfile().expect("a temporary file");
    let placement = Placement::default();
    // Some names cannot be written, such as an empty link.
    if Pick::write(&picks, &Copy::default(), &placement, &copied, std::io::sink()).is_err() {
        return false;
    }
    copied.rewind().expect("a seek");
    let stays = |path: &Path| path.components().all(|part| matches!(part, Component::Normal(_)));
    for entry in tar::Archive::new(copied).entries_with_seek().expect("a tar") {
        let entry = entry.expect("a well-formed entry");
        let path = entry.path().expect("a path");
        // The guest's `tar` ends a name at a NUL.
        assert!(stays(&path) && !entry.path_bytes().contains(&0), "{path:?}");
        if entry.header().entry_type().is_hard_link() {
            assert!(entry.link_name().expect("a link").is_some_and(|target| stays(&target)));
        }
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    tars::plain()
}
