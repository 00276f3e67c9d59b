//! `/etc/hosts`. It names the sandbox, so it lives in memory: a restore then writes no disk block.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;

use crate::accounts::read_text;
use crate::{Result, Step};

const PATH: &str = "/etc/hosts";
const SOURCE: &str = "/dev/.hosts";
const MARK: &str = " # this sandbox";

pub struct Hosts(File);

impl Hosts {
    /// Covers the image's file with a copy.
    pub fn mount() -> Result<Self> {
        let mount = || {
            let mut text = read_text(PATH);
            if !text.split_whitespace().any(|word| word == "localhost") {
                text.insert_str(0, "127.0.0.1 localhost\n::1 localhost ip6-localhost\n");
            }
            if !fs::symlink_metadata(PATH).is_ok_and(|metadata| metadata.is_file()) {
                let _ = fs::remove_file(PATH);
                File::create(PATH)?;
            }
            fs::write(SOURCE, text)?;
            rustix::mount::mount_bind(SOURCE, PATH)?;
            File::options().read(true).write(true).open(PATH)
        };
        mount().map(Self).step("mount /etc/hosts")
    }

    /// Replaces the sandbox's own line, and keeps the others.
    pub fn name(&self, host: &str) -> io::Result<()> {
        let (mut file, mut old) = (&self.0, Vec::new());
        file.rewind()?;
        file.read_to_end(&mut old)?;
        let new = renamed(&String::from_utf8_lossy(&old), host);
        file.write_all_at(new.as_bytes(), 0)?;
        if new.len() < old.len() {
            file.set_len(new.len() as u64)?;
        }
        Ok(())
    }
}

fn renamed(text: &str, host: &str) -> String {
    let others = text.lines().filter(|line| !line.ends_with(MARK)).flat_map(|line| [line, "\n"]);
    others.chain(["127.0.1.1 ", host, MARK, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_the_old_one_and_keeps_additions() {
        let edited = renamed("127.0.0.1 localhost", "parent") + "127.0.0.9 db\n";
        let expected = "127.0.0.1 localhost\n127.0.0.9 db\n127.0.1.1 child # this sandbox\n";
        assert_eq!(renamed(&edited, "child"), expected);
    }
}
