//! Which words a request or a hook may add to a guest kernel's command line.
//!
//! No such word reaches the VMM or its jail. These rules keep envd's part of the guest as it is: its
//! start, console, devices, network, cgroups and randomness.

use crate::error::{Error, Result};

const MAX_LEN: usize = 512;
/// The kernel's own parameters that are allowed.
const KERNELS: [&str; 16] = [
    "audit",
    "default_hugepagesz",
    "hugepages",
    "hugepagesz",
    "init_on_alloc",
    "init_on_free",
    "loglevel",
    "mitigations",
    "norandmaps",
    "nosmt",
    "numa",
    "preempt",
    "psi",
    "quiet",
    "transparent_hugepage",
    "vsyscall",
];
/// A name with a dot is for a driver, or else for a program that reads `/proc/cmdline`. Those that
/// start with one of these are for parts that envd stands on.
const RESERVED: [&str; 24] = [
    "8250",
    "acpi",
    "block",
    "clocksource",
    "cpuidle",
    "dyndbg",
    "ext4",
    "i8042",
    "jbd2",
    "kernel",
    "memory",
    "module",
    "page_",
    "printk",
    "random",
    "rcu",
    "rng",
    "srcu",
    "sysctl",
    "tcp",
    "veth",
    "virtio",
    "workqueue",
    "zswap",
];

/// Returns the words with single spaces between them.
pub fn check(args: &str) -> Result<String> {
    if args.len() > MAX_LEN {
        return Err(Error::Invalid(format!("extraBootArgs may have {MAX_LEN} bytes")));
    }
    let is_allowed = |word: &&str| {
        // The kernel takes a dash in a name for an underscore.
        let name = word.split('=').next().unwrap_or_default().replace('-', "_");
        let is_free = name.contains('.') && !RESERVED.iter().any(|part| name.starts_with(part));
        word.chars().all(|c| c.is_ascii_alphanumeric() || "._-=,:/@+".contains(c))
            && (is_free && !name.ends_with(".dyndbg") || KERNELS.contains(&&*name))
    };
    let words: Vec<_> = args.split_whitespace().collect();
    match words.iter().find(|word| !is_allowed(word)) {
        None => Ok(words.join(" ")),
        Some(word) => Err(Error::Invalid(format!(
            "extraBootArgs cannot have `{word:.80}`. It takes names of your own that have a dot, \
             such as `app.mode=test` or `systemd.unit=rescue.target`, and these: {}",
            KERNELS.join(", ")
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_envd_stands_on_cannot_be_changed() {
        assert_eq!(check(" app.mode=a,b\n quiet ").unwrap(), "app.mode=a,b quiet");
        for word in
            ["rdinit=/bin/sh", "--", "virtio-mmio.device=1", "sysctl.a.b=1", "a.b=\"", "mem=1M"]
        {
            let refusal = check(&format!("quiet {word}")).unwrap_err().to_string();
            assert!(refusal.contains(word), "{refusal}");
        }
    }
}
