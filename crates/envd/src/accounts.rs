//! Users and groups. A static program has no NSS, so these come from the two files alone.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Who runs what names no user, if the image names none either.
pub const DEFAULT_USER: &str = "user";

const MAX_TEXT: u64 = 8 << 20;

/// The text of a regular file, or nothing if it cannot be read. The guest's root may have put a
/// pipe or a device in its place, which must neither block envd nor fill its memory.
pub fn read_text(path: impl AsRef<Path>) -> String {
    let mut bytes = Vec::with_capacity(4096);
    if let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
        && file.metadata().is_ok_and(|metadata| metadata.is_file())
    {
        let _ = file.take(MAX_TEXT).read_to_end(&mut bytes);
    }
    String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// The number as text, if the user has no entry.
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// All of the user's groups, `gid` among them.
    pub groups: Vec<u32>,
    pub home: PathBuf,
}

/// `/etc/passwd` and `/etc/group`, as they were when loaded.
pub struct Accounts {
    passwd: String,
    group: String,
}

/// A line of either file: `name:password:id:rest`.
struct Record<'a> {
    name: &'a str,
    id: u32,
    rest: &'a str,
}

fn records(text: &str) -> impl Iterator<Item = Record<'_>> {
    text.lines().filter_map(|line| {
        let mut fields = line.splitn(4, ':');
        let (name, id) = (fields.next()?, parse_id(fields.nth(1)?)?);
        Some(Record { name, id, rest: fields.next().unwrap_or_default() })
    })
}

/// To the kernel the highest number means "no change", which would leave a command as root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn name_of(text: &str, id: u32) -> String {
    let record = records(text).find(|record| record.id == id);
    record.map_or_else(|| id.to_string(), |record| record.name.into())
}

impl Accounts {
    pub fn load() -> Self {
        Self { passwd: read_text("/etc/passwd"), group: read_text("/etc/group") }
    }

    /// With `root`, and with `user` if that is wanted, even where boot could not write the files.
    pub fn with_standard(mut self, wants_user: bool) -> Self {
        let id = self.free_id();
        self.passwd += "\nroot:x:0:0::/root:";
        if wants_user {
            self.passwd += &format!("\n{DEFAULT_USER}:x:{id}:{id}::/home/{DEFAULT_USER}:");
        }
        self
    }

    /// Finds `name`, `uid`, `name:group` or `uid:gid` as Docker does: a number needs no entry, and
    /// a given group is the only one.
    pub fn user(&self, spec: &str) -> Option<User> {
        let (name, group) = spec.split_once(':').unwrap_or((spec, ""));
        let uid = parse_id(name);
        let record = records(&self.passwd).find(|user| user.name == name || Some(user.id) == uid);
        let record = record.or(uid.map(|id| Record { name, id, rest: "0" }))?;
        let mut fields = record.rest.split(':');
        let mut groups = vec![parse_id(fields.next()?)?];
        let home = fields.nth(1).filter(|home| home.starts_with('/')).unwrap_or("/");
        if group.is_empty() {
            let (gid, name) = (groups[0], record.name);
            let others = records(&self.group).filter(|group| group.id != gid);
            let joined = others.filter(|group| group.rest.split(',').any(|member| member == name));
            groups.extend(joined.map(|group| group.id));
        } else {
            groups[0] = self.group_id(group).or_else(|| parse_id(group))?;
        }
        let (name, uid, gid) = (record.name.into(), record.id, groups[0]);
        Some(User { name, uid, gid, groups, home: home.into() })
    }

    pub fn has_user(&self, name: &str) -> bool {
        records(&self.passwd).any(|user| user.name == name)
    }

    pub fn group_id(&self, name: &str) -> Option<u32> {
        records(&self.group).find(|group| group.name == name).map(|group| group.id)
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }

    /// The first number from 1000 that is neither a user's nor a group's.
    pub fn free_id(&self) -> u32 {
        let mut id = 1000;
        // The group may have outlived its account, whose files still have that number.
        let groups = || records(&self.group).filter(|group| group.name != DEFAULT_USER);
        while records(&self.passwd).chain(groups()).any(|record| record.id == id) {
            id += 1;
        }
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accounts() -> Accounts {
        let passwd =
            "root:x:0:0::/root:/bin/sh\n# note\n\nbad:x:no\nnode:x:1000:1000:N:/home/node:";
        let group = "root:x:0:\nsudo:x:27:other,node\nnode:x:1000:node\nextra:x:1001:nodes";
        Accounts { passwd: passwd.into(), group: group.into() }
    }

    #[test]
    fn every_form_of_an_images_user_is_understood() {
        for (spec, name, uid, groups, home) in [
            ("node", "node", 1000, vec![1000, 27], "/home/node"),
            ("1000", "node", 1000, vec![1000, 27], "/home/node"),
            ("node:sudo", "node", 1000, vec![27], "/home/node"),
            ("4242", "4242", 4242, vec![0], "/"),
            ("4242:77", "4242", 4242, vec![77], "/"),
        ] {
            let user = User { name: name.into(), uid, gid: groups[0], groups, home: home.into() };
            assert_eq!(accounts().user(spec), Some(user));
        }
    }

    #[test]
    fn unknown_names_and_the_reserved_number_are_refused() {
        for spec in ["nobody", "bad", "node:wheel", "", "4294967295", "1:4294967295"] {
            assert_eq!(accounts().user(spec), None, "{spec}");
        }
    }

    #[test]
    fn a_pipe_or_a_device_reads_as_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let pipe = directory.path().join("passwd");
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RUSR).unwrap();
        assert_eq!([read_text(pipe), read_text("/dev/zero")], ["", ""]);
    }

    #[test]
    fn a_new_account_shares_no_number() {
        assert_eq!(accounts().free_id(), 1002);
    }
}
