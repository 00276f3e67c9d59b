//! What this host offers to the engines.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};

use crate::{Baseline, arch};

/// As much of a processor as a memory snapshot depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cpu {
    pub model: String,
    pub features: BTreeSet<String>,
    /// All that its guests see, if it is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
}

impl Cpu {
    pub fn of_host() -> io::Result<Self> {
        let info = std::fs::read_to_string("/proc/cpuinfo")?;
        let model: Vec<_> = arch::CPU_MODEL_KEYS.iter().map(|key| field(&info, key)).collect();
        let features = field(&info, arch::CPU_FEATURES_KEY).split_whitespace();
        let relied_on = |name: &&str| arch::CPU_FEATURES.iter().any(|p| name.starts_with(p));
        let features = features.filter(relied_on).map(str::to_owned).collect();
        Ok(Self { model: model.join(" "), features, baseline: None })
    }

    /// Why a guest that ran on `other` cannot go on here, if it cannot.
    pub fn cannot_replace(&self, other: &Self) -> Option<String> {
        if let Some(baseline) = other.baseline {
            let [here, there] = [self, other].map(|cpu| cpu.model.split(' ').next().unwrap_or(""));
            let lacking = baseline.lacking(&self.features);
            return (here != there)
                .then(|| format!("it ran on a CPU from {there} and this one is from {here}"))
                .or(lacking.map(|name| format!("this CPU lacks `{name}`, which {baseline} has")));
        }
        if self.model != other.model {
            return Some(format!("it ran on CPU `{}` and this is `{}`", other.model, self.model));
        }
        let missing = other.features.difference(&self.features).next()?;
        Some(format!("this CPU lacks the feature `{missing}`"))
    }
}

fn field<'a>(cpuinfo: &'a str, key: &str) -> &'a str {
    let mut pairs = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(name, _)| name.trim() == key).map_or("", |(_, value)| value.trim())
}

/// Whether KVM can run a stock kernel here, and why not. That the device opens is not enough:
/// software implementations such as PVM offer it too, and their guests die at once.
pub fn kvm_usable() -> Result<(), String> {
    const KVM_CREATE_VM: libc::Ioctl = 0xae01;
    let kvm = File::options().read(true).write(true).open("/dev/kvm");
    let kvm = kvm.map_err(|error| format!("cannot open /dev/kvm: {error}"))?;
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut features = field(&info, arch::CPU_FEATURES_KEY).split_whitespace();
    if !arch::VIRTUALISATION.is_empty() && !features.any(|f| arch::VIRTUALISATION.contains(&f)) {
        return Err("/dev/kvm opens, but the CPU has no hardware virtualisation".to_owned());
    }
    // SAFETY: this ioctl takes its argument by value and returns a descriptor that nothing else
    // owns.
    unsafe {
        match libc::ioctl(kvm.as_raw_fd(), KVM_CREATE_VM, 0usize) {
            ..0 => return Err(format!("KVM cannot make a VM: {}", io::Error::last_os_error())),
            vm => drop(OwnedFd::from_raw_fd(vm)),
        }
    }
    Ok(())
}

/// The real path of a program on `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH")?;
    let found = std::env::split_paths(&folders).map(|dir| dir.join(name)).find(|p| p.is_file());
    found?.canonicalize().ok()
}

/// The QEMU for this architecture.
pub fn find_qemu() -> Result<PathBuf, String> {
    find_program(arch::QEMU).ok_or_else(|| format!("{} is not on PATH", arch::QEMU))
}

/// The `major.minor.patch` that a VMM reports.
pub fn version_of(program: &Path) -> io::Result<String> {
    let output = Command::new(program).arg("--version").output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    let version = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    version.map(str::to_owned).ok_or_else(|| io::Error::other("it does not report a version"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_replaces_its_own_model_or_one_that_was_held_to_a_baseline() {
        let cpu = |model: &str, features: &[&str]| Cpu {
            model: model.to_owned(),
            features: features.iter().map(|&f| f.to_owned()).collect(),
            baseline: None,
        };
        let old = cpu("a", &["avx"]);
        assert_eq!(cpu("a", &["avx", "avx2"]).cannot_replace(&old), None);
        assert!(cpu("a", &[]).cannot_replace(&old).unwrap().contains("`avx`"));
        assert!(cpu("b", &["avx"]).cannot_replace(&old).unwrap().contains("`b`"));

        let held = Cpu { baseline: Some(Baseline::V2), ..cpu("a 6 143", &["amx_tile"]) };
        assert_eq!(cpu("a 6 85", &["sse4_2", "aes"]).cannot_replace(&held), None);
        assert!(cpu("a 6 85", &["sse4_2"]).cannot_replace(&held).unwrap().contains("`aes`"));
        assert!(
            cpu("b 25 1", &["sse4_2", "aes"]).cannot_replace(&held).unwrap().contains("from b")
        );
    }
}
