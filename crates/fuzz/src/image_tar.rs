//! A layer's tar gives the same entries however it arrives, and files of the size that they claim.

use std::io::{self, Read};

use coppice_ext4::Path;
use coppice_image::fuzzing::Archive;

use crate::tars;

/// How much of a file is expanded. A sparse one may be of any size.
const MAX_READ: u64 = 32 << 10;

pub fn run(input: &[u8]) -> bool {
    let tar = tars::with_checksums(input);
    let (mut whole, mut pieces) = (Vec::new(), Vec::new());
    let is_accepted = list(&tar[..], &mut whole).is_some();
    assert_eq!(list(Trickle(&tar), &mut pieces).is_some(), is_accepted);
    assert_eq!(pieces, whole);
    is_accepted
}

/// Adds each entry's path, link and content to `found`.
fn list(tar: impl Read, found: &mut Vec<[Vec<u8>; 3]>) -> Option<()> {
    let mut archive = Archive::new(tar);
    while let Some(entry) = archive.next().ok()? {
        for name in Path::parse(&entry.path).iter().flat_map(Path::names) {
            assert!(!matches!(*name, b"" | b"." | b"..") && !name.contains(&b'/'));
        }
        assert!(entry.attributes.mtime.nanoseconds < 1_000_000_000);
        let (size, mut content) = (entry.map.size, Vec::new());
        assert!(entry.map.stored() <= size);
        entry.map.expand(archive.data()).take(MAX_READ).read_to_end(&mut content).ok()?;
        assert_eq!(content.len() as u64, size.min(MAX_READ));
        found.push([entry.path, entry.link, content]);
    }
    Some(())
}

/// Gives a few bytes at a time.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(61).read(buffer)
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    tars::layers()
}
