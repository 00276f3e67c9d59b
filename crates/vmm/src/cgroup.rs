//! The cgroups that bound VMMs: v2, and v1 for a controller that is mounted there.
//!
//! ```text
//! <base>/<name>/<node>/<vm>
//! ```
//!
//! In v1 the base is the node's own cgroup, so that limits on the node cover its VMs. In v2 a
//! cgroup with processes can have no limited children, so the base is the root.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];
const PERIOD_MICROS: u64 = 100_000;
/// What v1 reads back for "no limit" is above this.
const UNLIMITED: u64 = 1 << 62;

/// One controller's folder.
#[derive(Clone, Debug, PartialEq)]
struct Place {
    dir: PathBuf,
    is_v2: bool,
}

impl Place {
    /// The base of `controller`, given `/proc/self/mountinfo` and `/proc/self/cgroup`.
    fn base(controller: &str, mounts: &str, memberships: &str) -> Option<Self> {
        let has = |list: &str| list.split(',').any(|name| name == controller);
        let mounted = |kind: &str| {
            mounts.lines().find_map(|line| {
                let (mount, source) = line.split_once(" - ")?;
                let source: Vec<_> = source.split(' ').collect();
                let mut mount = mount.split(' ').skip(3);
                (source[0] == kind && (kind == "cgroup2" || has(source.get(2)?)))
                    .then_some((mount.next()?, Path::new(mount.next()?)))
            })
        };
        let Some((root, point)) = mounted("cgroup") else {
            return mounted("cgroup2").map(|(_, point)| Self { dir: point.into(), is_v2: true });
        };
        let mut lists = memberships.lines().filter_map(|it| it.split_once(':')?.1.split_once(':'));
        let own = Path::new(lists.find(|(list, _)| has(list))?.1);
        Some(Self { dir: point.join(own.strip_prefix(root).ok()?), is_v2: false })
    }

    fn join(&self, name: impl AsRef<Path>) -> Self {
        Self { dir: self.dir.join(name), is_v2: self.is_v2 }
    }

    fn file(&self, v1: &str, v2: &str) -> PathBuf {
        self.dir.join(if self.is_v2 { v2 } else { v1 })
    }

    fn make(&self) -> io::Result<()> {
        match fs::create_dir(&self.dir) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => named(&self.dir, error),
            _ => Ok(()),
        }
    }

    fn limit_memory(&self, bytes: Option<u64>) -> io::Result<()> {
        let none = if self.is_v2 { "max" } else { "-1" };
        let text = bytes.map_or(none.to_owned(), |bytes| bytes.to_string());
        write(&self.file("memory.limit_in_bytes", "memory.max"), &text)
    }

    fn number(&self, v1: &str, v2: &str) -> Option<u64> {
        fs::read_to_string(self.file(v1, v2)).ok()?.trim().parse().ok()
    }

    /// The memory that it uses, apart from the page cache.
    fn held(&self) -> Option<u64> {
        let used = self.number("memory.usage_in_bytes", "memory.current")?;
        let stat = fs::read_to_string(self.dir.join("memory.stat")).ok()?;
        let prefix = if self.is_v2 { "" } else { "total_" };
        let cached = stat.lines().filter_map(|line| {
            let (key, value) = line.strip_prefix(prefix)?.split_once(' ')?;
            matches!(key, "active_file" | "inactive_file").then(|| value.parse::<u64>().ok())?
        });
        Some(used.saturating_sub(cached.sum()))
    }

    /// `None` if its memory has no limit.
    fn room(&self) -> Option<Room> {
        let total =
            self.number("memory.limit_in_bytes", "memory.max").filter(|&it| it < UNLIMITED)?;
        Some(Room { total, available: total.saturating_sub(self.held()?) })
    }
}

fn named<T>(path: &Path, error: io::Error) -> io::Result<T> {
    Err(io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn write(path: &Path, text: &str) -> io::Result<()> {
    fs::write(path, text).or_else(|error| named(path, error))
}

/// A bound on memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub total: u64,
    pub available: u64,
}

/// The cgroup of all of one node's VMs.
#[derive(Debug)]
pub struct Cgroups {
    /// In the order of [`CONTROLLERS`].
    places: Vec<Place>,
    /// Those above it that limit memory.
    limited: Vec<Place>,
}

impl Cgroups {
    /// The usual name.
    pub const NAME: &str = "coppice";

    /// Makes `<name>/<node>`, and removes the empty cgroups that an earlier run left in it.
    pub fn open(name: &Path, node: &str) -> io::Result<Self> {
        let mut places = Vec::new();
        for (controller, mut place) in CONTROLLERS.into_iter().zip(Self::bases()?) {
            let offer = |place: &Place| match place.is_v2 {
                true => write(&place.dir.join("cgroup.subtree_control"), &format!("+{controller}")),
                false => Ok(()),
            };
            offer(&place)?;
            for part in &name.join(node) {
                place = place.join(part);
                place.make().and_then(|()| offer(&place))?;
            }
            places.push(place);
        }
        let above = places[0].dir.ancestors().skip(1);
        let above = above.map(|dir| Place { dir: dir.into(), is_v2: places[0].is_v2 });
        let cgroups = Self { limited: above.filter(|it| it.room().is_some()).collect(), places };
        cgroups.sweep();
        Ok(cgroups)
    }

    /// Which version has the memory controller, or why VMs can have no cgroups.
    pub fn version() -> io::Result<u8> {
        Ok(if Self::bases()?[0].is_v2 { 2 } else { 1 })
    }

    fn bases() -> io::Result<Vec<Place>> {
        let mounts = fs::read_to_string("/proc/self/mountinfo")?;
        let memberships = fs::read_to_string("/proc/self/cgroup")?;
        let base = |controller| {
            let missing =
                || io::Error::other(format!("the {controller} controller is not mounted"));
            Place::base(controller, &mounts, &memberships).ok_or_else(missing)
        };
        CONTROLLERS.into_iter().map(base).collect()
    }

    /// Limits the memory of all VMs together.
    pub fn limit_memory(&self, bytes: Option<u64>) -> io::Result<()> {
        // The kernel would kill VMs to get under a limit that is below what they hold now.
        if let Some(held) = self.places[0].held().filter(|&held| bytes.is_some_and(|it| it < held))
        {
            let why = format!("those that run hold {} MiB: end or pause some first", held >> 20);
            return Err(io::Error::other(why));
        }
        self.places[0].limit_memory(bytes)
    }

    /// Every limit on the VMs' memory together.
    pub fn rooms(&self) -> impl Iterator<Item = Room> {
        self.places[..1].iter().chain(&self.limited).filter_map(Place::room)
    }

    /// Removes what no VM is in.
    pub fn close(&self) {
        self.sweep();
        for place in &self.places {
            let _ = fs::remove_dir(&place.dir);
            // A cgroup of another name is the operator's, and may hold limits.
            let _ = place.dir.parent().filter(|it| it.ends_with(Self::NAME)).map(fs::remove_dir);
        }
    }

    fn sweep(&self) {
        for entry in self.places.iter().flat_map(|place| fs::read_dir(&place.dir)).flatten() {
            // This fails for files, and for cgroups that have a process.
            let _ = entry.map(|entry| fs::remove_dir(entry.path()));
        }
    }

    /// The cgroup of one VM, which may not exist yet.
    pub(crate) fn of(&self, vm: &str) -> Cgroup {
        Cgroup(self.places.iter().map(|place| place.join(vm)).collect())
    }
}

pub(crate) struct Limits {
    pub(crate) memory_bytes: u64,
    pub(crate) cpu_percent: u64,
    pub(crate) threads: u64,
}

/// One VM's cgroup. Dropping it removes it, once its process has ended.
pub struct Cgroup(Vec<Place>);

impl Cgroup {
    /// Returns its folder in v2, and the files in v1 to which a thread writes `0` in order to join.
    pub(crate) fn make(&self) -> io::Result<(Option<File>, Vec<File>)> {
        let mut places = self.0.clone();
        places.dedup();
        places.iter().try_for_each(Place::make)?;
        let (v2, v1): (Vec<_>, Vec<_>) = places.iter().partition(|place| place.is_v2);
        let tasks =
            v1.iter().map(|place| File::options().write(true).open(place.dir.join("tasks")));
        let folder = v2.first().map(|place| File::open(&place.dir)).transpose()?;
        Ok((folder, tasks.collect::<io::Result<_>>()?))
    }

    pub(crate) fn limit(&self, limits: &Limits) -> io::Result<()> {
        let [memory, cpu, pids] = &self.0[..] else { unreachable!("one for each controller") };
        memory.limit_memory(Some(limits.memory_bytes))?;
        write(&pids.dir.join("pids.max"), &limits.threads.to_string())?;
        let quota = PERIOD_MICROS * limits.cpu_percent / 100;
        let text = if cpu.is_v2 { format!("{quota} {PERIOD_MICROS}") } else { quota.to_string() };
        match write(&cpu.file("cpu.cfs_quota_us", "cpu.max"), &text) {
            // v1 refuses a quota above its parent's, which then is the limit.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput && !cpu.is_v2 => {}
            result => result?,
        }
        Ok(())
    }

    /// Gives it a tenth of the usual share of a CPU that others want too, or the usual again.
    pub(crate) fn set_low_priority(&self, is_low: bool) -> io::Result<()> {
        let cpu = &self.0[1];
        let usual = if cpu.is_v2 { 100 } else { 1024 };
        let share = if is_low { usual / 10 } else { usual };
        write(&cpu.file("cpu.shares", "cpu.weight"), &share.to_string())
    }

    /// Says whether it is gone. The kernel may need a moment after the end of its process.
    pub(crate) fn remove(&self) -> bool {
        let stays = |place: &&Place| fs::remove_dir(&place.dir).is_err() && place.dir.exists();
        self.0.iter().filter(stays).count() == 0
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.remove();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_is_taken_from_v1_if_it_is_mounted_there() {
        let mounts = "30 25 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n\
            31 25 0:27 /box /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n\
            32 25 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n";
        let base = |name| Place::base(name, mounts, "4:memory:/box/a\n1:cpu,cpuacct:/\n0::/b\n");
        let place = |dir: &str, is_v2| Some(Place { dir: dir.into(), is_v2 });
        assert_eq!(base("memory"), place("/sys/fs/cgroup/memory/a", false));
        assert_eq!(base("cpu"), place("/sys/fs/cgroup/cpu,cpuacct", false));
        assert_eq!(base("pids"), place("/sys/fs/cgroup/unified", true));
        assert_eq!(Place::base("pids", "", ""), None);
    }
}
