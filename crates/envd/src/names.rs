//! The files that tell one sandbox from another: `/etc/hosts`, `/etc/hostname` and the boot ID.
//!
//! Each is a file in memory that is bound over the usual path, so a restore writes no disk block.
//! envd keeps them open, and so can write them whatever has become of those paths.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::net::Ipv4Addr;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use coppice_protocol::control::GUEST;

use crate::accounts::read_text;
use crate::boot::optional;
use crate::{Result, Step, warn};

const MARK: &str = " # this sandbox";
const MAX_HOSTS: u64 = 16 << 20;
/// Docker gives every container these. Those that the image's file lacks are added to it.
const USUAL_HOSTS: [(&str, &str); 6] = [
    ("127.0.0.1", "localhost"),
    ("::1", "localhost ip6-localhost ip6-loopback"),
    ("fe00::0", "ip6-localnet"),
    ("ff00::0", "ip6-mcastprefix"),
    ("ff02::1", "ip6-allnodes"),
    ("ff02::2", "ip6-allrouters"),
];

/// A file is absent if the disk was too full to hold a mount point for it.
pub struct Names {
    hosts: Option<File>,
    hostname: Option<File>,
    boot_id: Option<File>,
    /// The host name, and more addresses and names for `hosts`.
    own: RefCell<(String, Vec<(String, String)>)>,
    /// What the host name stands for in a private network.
    address: Cell<Option<Ipv4Addr>>,
}

impl Names {
    pub fn mount() -> Self {
        Self {
            hosts: optional(mount_over("/etc/hosts", 0o644, &completed(read_text("/etc/hosts")))),
            hostname: optional(mount_over("/etc/hostname", 0o644, "")),
            // The kernel draws its own once, and all clones of a snapshot would share that.
            boot_id: optional(mount_over("/proc/sys/kernel/random/boot_id", 0o444, "")),
            own: RefCell::default(),
            address: Cell::default(),
        }
    }

    /// Makes the guest a new machine called `host`. The kernel's generator must be fresh.
    pub fn set(&self, host: &str, others: &[(String, String)]) {
        self.own.replace((host.into(), others.into()));
        warn(rustix::system::sethostname(host.as_bytes()).step("set the host name"));
        self.write_hosts();
        warn(edit(&self.hostname, |_| format!("{host}\n")).step("write /etc/hostname"));
        let boot_id = |_: &str| read_text("proc/sys/kernel/random/uuid");
        warn(edit(&self.boot_id, boot_id).step("write the boot ID"));
    }

    pub fn set_address(&self, address: Option<Ipv4Addr>) {
        if self.address.replace(address) != address {
            self.write_hosts();
        }
    }

    fn write_hosts(&self) {
        let (host, mut lines) = self.own.borrow().clone();
        lines.push((self.address.get().unwrap_or(GUEST).to_string(), host));
        warn(edit(&self.hosts, |old| renamed(old, &lines)).step("write /etc/hosts"));
    }
}

fn mount_over(path: &str, mode: u32, text: &str) -> Result<File> {
    let mount = || {
        if !fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_file()) {
            let _ = fs::remove_file(path);
            File::create(path)?;
        }
        // A relative path, and so in the initramfs.
        let source = Path::new(path).file_name().unwrap_or_default();
        let file =
            File::options().read(true).write(true).create_new(true).mode(mode).open(source)?;
        file.write_all_at(text.as_bytes(), 0)?;
        rustix::mount::mount_bind(source, path)?;
        io::Result::Ok(file)
    };
    mount().step(format_args!("mount {path}"))
}

fn edit(file: &Option<File>, change: impl FnOnce(&str) -> String) -> io::Result<()> {
    let (Some(mut file), mut old) = (file.as_ref(), Vec::new()) else { return Ok(()) };
    file.rewind()?;
    file.take(MAX_HOSTS).read_to_end(&mut old)?;
    let new = change(&String::from_utf8_lossy(&old));
    file.write_all_at(new.as_bytes(), 0)?;
    if new.len() < old.len() {
        file.set_len(new.len() as u64)?;
    }
    Ok(())
}

fn completed(hosts: String) -> String {
    let is_known = |name| hosts.split_whitespace().any(|word| Some(word) == name);
    let missing = USUAL_HOSTS.iter().filter(|(_, names)| !is_known(names.rsplit(' ').next()));
    missing.map(|(address, names)| format!("{address}\t{names}\n")).collect::<String>() + &hosts
}

/// Replaces the sandbox's own lines, and keeps the others.
fn renamed(hosts: &str, own: &[(String, String)]) -> String {
    let others = hosts.lines().filter(|line| !line.ends_with(MARK)).flat_map(|line| [line, "\n"]);
    let own = own.iter().map(|(address, name)| format!("{address}\t{name}{MARK}\n"));
    others.map(String::from).chain(own).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_replaces_the_old_one_and_keeps_additions() {
        let renamed = |old: &str, host: &str| renamed(old, &[(GUEST.to_string(), host.into())]);
        let edited = renamed("127.0.0.1 localhost", "parent") + "127.0.0.9 db\n";
        let expected = "127.0.0.1 localhost\n127.0.0.9 db\n169.254.0.2\tchild # this sandbox\n";
        assert_eq!(renamed(&edited, "child"), expected);
    }

    #[test]
    fn only_the_usual_names_that_an_image_lacks_are_added() {
        let all = completed(String::new());
        assert_eq!((all.lines().count(), completed(all.clone())), (6, all));
        assert!(completed("127.0.0.1 localhost\n".into()).starts_with("::1\t"));
    }
}
