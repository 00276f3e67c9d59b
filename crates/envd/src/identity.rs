//! Who this sandbox is, and the defaults that follow from that.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use coppice_protocol::control::DEFAULT_PATH;
use coppice_protocol::control::{Init, TOOLKIT};
use coppice_protocol::envd::connect::{Code, Error};
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::accounts::{Accounts, DEFAULT_USER, User};
use crate::boot::{self, Guest, Image, TOOLS};
use crate::{Result, Step, files, warn};

pub struct Identity {
    pub token: String,
    env: BTreeMap<String, String>,
    /// The variables that name the bundle with the egress gateway's CA.
    pub trust: RefCell<BTreeMap<String, String>>,
    user: String,
    workdir: Option<String>,
    needs_tools: bool,
    /// Its commands get Docker's variables, and no others.
    is_container: bool,
    /// The value of `HOSTNAME`, which the steps of a build do not have.
    hostname: Option<String>,
    first_accounts: Rc<Accounts>,
}

impl Identity {
    /// Applies `init` to the system. No step that the guest's root can spoil is fatal.
    pub fn take(init: Init, guest: &Guest, image: &Image) -> Self {
        // A sandbox that resumes is the machine that it was, and a clone is a new one.
        let previous = guest.sandbox_id.replace(Some(init.sandbox_id.clone()));
        let is_new = previous.as_ref() != Some(&init.sandbox_id);
        let main = init.container.as_ref().map(|container| &container.main);
        let hostname = main.and_then(|main| main.hostname.clone()).unwrap_or(init.sandbox_id);
        if is_new {
            image.names.set(&hostname, main.map_or(&[], |main| &main.hosts));
        }
        let first_accounts = guest.first_accounts.get_or_init(|| {
            if !init.adds_no_user {
                warn(boot::add_user().step("add the default account"));
            }
            if !init.building {
                warn(boot::add_container_files().step("add /etc/mtab and /.dockerenv"));
            }
            Rc::new(Accounts::load().with_standard(!init.adds_no_user))
        });
        let given = |text: &String| !text.is_empty();
        let identity = Self {
            token: init.access_token,
            env: init.env,
            trust: RefCell::default(),
            user: init.user.filter(given).unwrap_or_else(|| DEFAULT_USER.into()),
            workdir: init.workdir.filter(given),
            needs_tools: image.needs_tools,
            is_container: main.is_some(),
            hostname: (!init.building).then_some(hostname),
            first_accounts: first_accounts.clone(),
        };
        if is_new {
            warn(identity.make_workdir().step("make the working directory"));
        }
        identity
    }

    /// Lets the node warm a generic guest up, with commands that use the guest tools alone.
    pub fn generic(token: String) -> Self {
        Self {
            token,
            env: BTreeMap::new(),
            trust: RefCell::default(),
            user: "root".into(),
            workdir: None,
            needs_tools: true,
            is_container: false,
            hostname: None,
            first_accounts: Rc::new(Accounts::load().with_standard(false)),
        }
    }

    fn make_workdir(&self) -> io::Result<()> {
        if self
            .workdir
            .as_ref()
            .is_none_or(|path| path.starts_with('/') && Path::new(path).is_dir())
        {
            return Ok(());
        }
        // An unknown default user is reported to each request that needs it.
        let caller = self.caller("").or_else(|_| self.caller("0")).map_err(io::Error::other)?;
        let path = caller.resolve("").map_err(io::Error::other)?;
        match self.is_container {
            true => std::fs::create_dir_all(path),
            false => files::make_directories(&path, &caller.user),
        }
    }

    /// The user that a request names, or the default one if `name` is empty.
    pub fn caller(&self, name: &str) -> Result<Caller, Error> {
        let name = if name.is_empty() { &self.user } else { name };
        let unknown = || {
            let message = match self.is_container {
                true => format!("unable to find user {name}: no matching entries in passwd file"),
                false => format!("invalid username: '{name}'"),
            };
            Error::new(Code::Unauthenticated, message)
        };
        let accounts = Accounts::load();
        // Commands must still run when root has removed or wrecked `/etc/passwd`.
        let is_standard = [self.user.as_str(), DEFAULT_USER, "root"].contains(&name);
        let remembered = || self.first_accounts.user(name).filter(|_| is_standard);
        let user = accounts.user(name).or_else(remembered).ok_or_else(unknown)?;
        Ok(Caller { user, accounts, workdir: self.workdir.clone() })
    }

    /// The variables of the whole sandbox.
    pub fn variables(&self) -> BTreeMap<String, String> {
        self.env.clone().into_iter().chain(self.trust.borrow().clone()).collect()
    }

    /// The variables of a command.
    pub fn environment(
        &self,
        user: &User,
        own: &BTreeMap<String, String>,
    ) -> BTreeMap<String, String> {
        let home = user.home.to_string_lossy();
        let base = [
            ("PATH", DEFAULT_PATH),
            ("HOME", &home),
            ("USER", &user.name),
            ("LOGNAME", &user.name),
        ];
        let shared = self.variables();
        let given = shared.iter().chain(own).map(|(name, value)| (name.as_str(), value.as_str()));
        let mut env = BTreeMap::<String, String>::new();
        let hostname = self.hostname.as_deref().map(|name| ("HOSTNAME", name));
        let base = &base[..if self.is_container { 2 } else { base.len() }];
        for (name, value) in base.iter().copied().chain(hostname).chain(given) {
            env.insert(name.into(), value.into());
        }
        if self.is_container {
            return env;
        }
        for (tools, wanted) in [(TOOLKIT, Path::new(TOOLKIT).is_dir()), (TOOLS, self.needs_tools)] {
            if let Some(path) = env.get_mut("PATH").filter(|path| wanted && !path.contains(tools)) {
                *path = format!("{path}:{tools}");
            }
        }
        // The login script that boot installs restores these.
        for (name, copy) in [("PATH", "COPPICE_PATH"), ("PAGER", "COPPICE_PAGER")] {
            if let Some(value) = env.get(name) {
                env.insert(copy.into(), value.clone());
            }
        }
        env
    }
}

/// The user behind one request.
pub struct Caller {
    pub user: User,
    pub accounts: Accounts,
    workdir: Option<String>,
}

impl Caller {
    /// The absolute path that the caller means. Relative paths start at home.
    pub fn resolve(&self, path: &str) -> Result<PathBuf, Error> {
        let path = if path.is_empty() { self.workdir.as_deref().unwrap_or("") } else { path };
        let invalid = |why| Err(Error::new(Code::InvalidArgument, format!("path {path:?} {why}")));
        let path = match path.strip_prefix('~') {
            _ if path.contains('\0') => return invalid("holds a NUL"),
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
            _ => path,
        };
        let mut clean = PathBuf::new();
        for component in self.user.home.join(path).components() {
            match component {
                Component::ParentDir => drop(clean.pop()),
                other => clean.push(other),
            }
        }
        Ok(clean)
    }
}

/// Brings what a restored kernel has from its snapshot up to date.
pub fn refresh_kernel(init: &Init) -> Result<()> {
    set_clock(init.now_nanos).step("set the clock")?;
    reseed(init.entropy).step("reseed the random generator")
}

pub fn set_clock(nanos: u64) -> io::Result<()> {
    let now = Timespec::try_from(std::time::Duration::from_nanos(nanos));
    Ok(clock_settime(ClockId::Realtime, now.map_err(io::Error::other)?)?)
}

/// Mixes `entropy` into the kernel's pool and has the generator take it at once, so that the
/// clones of one snapshot draw different numbers.
fn reseed(entropy: [u8; 32]) -> io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        bytes: libc::c_int,
        data: [u8; 32],
    }
    let info = PoolInfo { bits: 256, bytes: 32, data: entropy };
    let device = File::open("dev/urandom")?;
    // SAFETY: `info` is a `rand_pool_info` followed by the bytes that it counts, and is only read.
    // The second request takes no argument.
    let failed = unsafe {
        libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &raw const info) < 0
            || libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user() -> User {
        User { name: "me".into(), uid: 1, gid: 1, groups: vec![1], home: "/home/me".into() }
    }

    #[test]
    fn paths_start_at_home_and_the_empty_one_is_the_workdir() {
        let workdir = Some("/app".into());
        let caller = Caller { user: user(), accounts: Accounts::load(), workdir };
        for (path, expected) in [
            ("", "/app"),
            ("~", "/home/me"),
            ("~//a", "/home/me/a"),
            ("./a/../b/", "/home/me/b"),
            ("/../etc", "/etc"),
            ("~lock", "/home/me/~lock"),
        ] {
            assert_eq!(caller.resolve(path).unwrap().to_str(), Some(expected));
        }
        assert_eq!(caller.resolve("a\0b").unwrap_err().code, Code::InvalidArgument);
    }

    #[test]
    fn later_variables_win_and_the_tools_come_last() {
        let map = |pairs: [(&str, &str); 2]| pairs.map(|(k, v)| (k.into(), v.into())).into();
        let identity = Identity {
            token: String::new(),
            env: map([("PATH", "/opt/bin"), ("A", "sandbox")]),
            trust: RefCell::default(),
            user: String::new(),
            workdir: None,
            needs_tools: true,
            is_container: false,
            hostname: None,
            first_accounts: Accounts::load().into(),
        };
        let env = identity.environment(&user(), &map([("A", "command"), ("USER", "other")]));
        assert_eq!([&env["A"], &env["USER"], &env["HOME"]], ["command", "other", "/home/me"]);
        assert_eq!([&env["PATH"], &env["COPPICE_PATH"]], ["/opt/bin:/.coppice/bin"; 2]);
    }
}
