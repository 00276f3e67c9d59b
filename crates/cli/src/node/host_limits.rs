//! The host's settings that matter once it has a thousand sandboxes.

use std::fs::read_to_string;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

const SANDBOXES: u64 = 1000;

/// What was found, or what is wrong.
type Finding = Result<String, String>;

/// Each setting's name, its state, and how to mend it.
pub fn examine(data_dir: &Path) -> Vec<(&'static str, Finding, &'static str)> {
    let sysctls = |names: &[&str], wanted| {
        let each = names.iter().map(|name| at_least(name, sysctl(name), wanted));
        each.collect::<Result<Vec<_>, _>>().map(|found| found.join(", "))
    };
    // A sandbox takes about ten descriptors and eight threads, and its clients' connections more.
    let files = at_least("the hard limit", getrlimit(Resource::Nofile).maximum, 32 * SANDBOXES);
    let files = files.and_then(|own| sysctls(&["fs.file-max"], 100 * SANDBOXES).map(|_| own));
    let sysctl_advice = "raise that sysctl";
    vec![
        (
            "conntrack",
            connection_table(),
            "raise the sysctls net.netfilter.nf_conntrack_max and nf_conntrack_buckets to that",
        ),
        (
            "open files",
            files,
            "raise it with `ulimit -Hn`, LimitNOFILE in the unit, or the sysctl fs.file-max",
        ),
        (
            "threads",
            sysctls(&["kernel.pid_max", "kernel.threads-max"], 16 * SANDBOXES),
            sysctl_advice,
        ),
        (
            "namespaces",
            sysctls(&["user.max_net_namespaces", "user.max_mnt_namespaces"], 2 * SANDBOXES),
            sysctl_advice,
        ),
        ("mappings", sysctls(&["vm.max_map_count"], 32 * SANDBOXES), sysctl_advice),
        ("backlog", sysctls(&["net.core.somaxconn"], SANDBOXES), sysctl_advice),
        (
            "overcommit",
            overcommit(sysctl("vm.overcommit_memory")),
            "set the sysctl vm.overcommit_memory to 0",
        ),
        (
            "KVM starts",
            kvm_starts(),
            "mount cgroup2 with favordynmods, or load kvm with nx_huge_pages=never",
        ),
        ("file system", file_system(data_dir), "put the data folder on ext4, XFS or Btrfs"),
    ]
}

fn sysctl(name: &str) -> Option<u64> {
    read_to_string(Path::new("/proc/sys").join(name.replace('.', "/"))).ok()?.trim().parse().ok()
}

/// A limit that is absent is no limit.
fn at_least(name: &str, limit: Option<u64>, wanted: u64) -> Finding {
    match limit {
        None => Ok(format!("{name} is not set")),
        Some(limit) if limit >= wanted => Ok(format!("{name} is {limit}")),
        Some(limit) => Err(format!("{name} is {limit}, and {SANDBOXES} sandboxes need {wanted}")),
    }
}

fn overcommit(mode: Option<u64>) -> Finding {
    match mode {
        Some(2) => Err("it is off, so each VM would count with all its memory".into()),
        _ => Ok("allowed".into()),
    }
}

/// Before Linux 6.12, KVM moves a thread of each new VM into its cgroup, and so waits for an RCU
/// grace period while it holds up every fork on the host.
fn kvm_starts() -> Finding {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let has_thread = read_to_string("/sys/module/kvm/parameters/nx_huge_pages")
        .is_ok_and(|it| it.trim() != "never");
    let is_favoured =
        read_to_string("/proc/self/mounts").is_ok_and(|it| it.contains("favordynmods"));
    match has_thread && !is_favoured && version(&release)[..] < [6, 12][..] {
        true => Err(format!("in Linux {release} each new VM waits for an RCU grace period")),
        false => Ok("no wait".into()),
    }
}

pub fn version(release: &str) -> Vec<u32> {
    release.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
}

fn file_system(data_dir: &Path) -> Finding {
    match data_dir.ancestors().find(|it| it.exists()).is_none_or(coppice_vmm::keeps_holes) {
        true => Ok("can take guests' memory".into()),
        false => Err("guests' memory cannot move to it when the host's runs out".into()),
    }
}

/// Whether the kernel's connection table, which all sandboxes share, suits the host's size.
pub fn connection_table() -> Finding {
    // Until the module is loaded there is no setting. This is its default on all but tiny hosts.
    const DEFAULT: u64 = 262_144;
    let entries = sysctl("net.netfilter.nf_conntrack_max").unwrap_or(DEFAULT);
    let memory = rustix::system::sysinfo();
    table_suits(entries, memory.totalram * u64::from(memory.mem_unit))
}

/// It must hold the open connections of a sandbox at the default limit for each GiB of memory, and
/// well over all that one sandbox can leave in it.
fn table_suits(entries: u64, memory_bytes: u64) -> Finding {
    let wanted = (memory_bytes >> 30).max(16) * u64::from(coppice_net::DEFAULT_CONNECTIONS);
    match entries {
        0 => Ok("no limit".to_owned()),
        _ if entries >= wanted => Ok(format!("{entries} entries")),
        _ => Err(format!("nf_conntrack_max is {entries}, and this host should have {wanted}")),
    }
}

#[cfg(test)]
mod tests {
    use super::table_suits;

    #[test]
    fn a_large_host_needs_more_than_the_default_connection_table() {
        assert_eq!(table_suits(262_144, 64 << 30).unwrap(), "262144 entries");
        assert!(table_suits(262_144, 384 << 30).unwrap_err().ends_with("should have 1572864"));
        assert!(table_suits(8192, 1 << 30).unwrap_err().ends_with("should have 65536"));
    }
}
