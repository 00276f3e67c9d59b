//! Docker's `HostConfig`: limits and privileges. Each field is honoured or refused.

use std::collections::BTreeMap;

use coppice_protocol::api::{JsonMap, StringMap};
use coppice_protocol::container::{Main, Restart};
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::wire::{is_zero, refuse_rest};

/// Linux's, from 0.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP \
    LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE \
    SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME \
    SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG \
    WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";
const ALL: u64 = (1 << 41) - 1;
/// The 14 that Docker gives.
const USUAL: u64 = 0xa804_25fb;
/// Likewise.
const RESOURCES: &str = "cpu fsize data stack core rss nproc nofile memlock as locks sigpending msgqueue \
    nice rtprio rttime";
/// Values that ask for what a microVM has anyway.
const HARMLESS: [(&str, &[&str]); 5] = [
    ("IpcMode", &["private", "shareable"]),
    ("CgroupnsMode", &["private", "host"]),
    ("Isolation", &["default"]),
    ("Runtime", &["runc"]),
    ("VolumeDriver", &["local"]),
];
/// Every guest has these, and a container sees all its guest's devices.
const DEVICES: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct HostConfig {
    pub(crate) auto_remove: bool,
    pub(crate) network_mode: String,
    pub(crate) port_bindings: BTreeMap<String, Vec<Binding>>,
    pub(crate) publish_all_ports: bool,
    pub(crate) binds: Vec<String>,
    pub(crate) mounts: Vec<JsonMap>,
    console_size: (u16, u16),
    init: bool,
    restart_policy: RestartPolicy,
    log_config: LogConfig,
    extra_hosts: Vec<String>,
    privileged: bool,
    cap_add: Vec<String>,
    cap_drop: Vec<String>,
    security_opt: Vec<String>,
    group_add: Vec<String>,
    ulimits: Vec<Ulimit>,
    devices: Vec<JsonMap>,
    sysctls: StringMap,
    tmpfs: StringMap,
    storage_opt: StringMap,
    shm_size: u64,
    memory: u64,
    memory_reservation: u64,
    pids_limit: i64,
    nano_cpus: u64,
    cpu_quota: i64,
    cpu_period: u64,
    #[serde(flatten)]
    rest: JsonMap,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Binding {
    pub(crate) host_ip: String,
    pub(crate) host_port: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct RestartPolicy {
    name: String,
    maximum_retry_count: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct LogConfig {
    r#type: String,
    config: StringMap,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Ulimit {
    name: String,
    soft: i64,
    hard: i64,
}

/// The bytes of `512m` or `10GB`.
fn size(what: &str, text: &str) -> Result<u64> {
    let lower = text.to_lowercase();
    let digits = lower.trim_end_matches(['k', 'm', 'g', 't', 'i', 'b']);
    let power = lower[digits.len()..].chars().next().and_then(|unit| "kmgt".find(unit));
    let bytes = digits
        .parse::<u64>()
        .ok()
        .and_then(|it| it.checked_mul(1 << power.map_or(0, |it| 10 * (it + 1))));
    bytes.ok_or_else(|| Error::invalid(format!("invalid size for {what}: {text:.64}")))
}

fn capabilities(names: &[String]) -> Result<u64> {
    names.iter().try_fold(0, |set, name| {
        let upper = name.to_uppercase();
        match CAPABILITIES.split(' ').position(|known| known == upper.trim_start_matches("CAP_")) {
            Some(number) => Ok(set | 1 << number),
            None if upper == "ALL" => Ok(ALL),
            None => Err(Error::invalid(format!("unknown capability: {name:.64?}"))),
        }
    })
}

impl HostConfig {
    /// Its part of the main process.
    pub(crate) fn main(&self, has_terminal: bool) -> Result<Main> {
        self.check_rest()?;
        let mut tmpfs = self.tmpfs.clone();
        tmpfs.extend(
            (self.shm_size > 0).then(|| ("/dev/shm".into(), format!("size={}", self.shm_size))),
        );
        let groups = self.group_add.clone();
        Ok(Main {
            terminal: has_terminal.then_some(self.console_size),
            init: self.init,
            restart: self.restart()?,
            hosts: self.extra_hosts.iter().map(|entry| host(entry)).collect::<Result<_>>()?,
            dropped_capabilities: ALL & !self.capabilities()?,
            no_new_privileges: self.forbids_new_privileges()?,
            ulimits: self.ulimits.iter().map(Ulimit::numbers).collect::<Result<_>>()?,
            groups,
            sysctls: self.sysctls.clone(),
            tmpfs,
            memory_bytes: Some(self.memory).filter(|&bytes| bytes > 0),
            pids: self.pids_limit.try_into().ok().filter(|&count| count > 0),
            log_bytes: self.log_config.bytes()?,
            ..Main::default()
        })
    }

    /// A part of a CPU is a whole one.
    pub(crate) fn cpus(&self) -> Option<u32> {
        let period = if self.cpu_period == 0 { 100_000 } else { self.cpu_period };
        let by_quota = u64::try_from(self.cpu_quota).unwrap_or(0).div_ceil(period);
        let count = self.nano_cpus.div_ceil(1_000_000_000).max(by_quota);
        (count > 0).then(|| count.try_into().unwrap_or(u32::MAX))
    }

    /// How much memory its VM must have, if it sets no limit and asks for more than is usual.
    pub(crate) fn reserved_mib(&self) -> Option<u32> {
        let mib =
            Some((self.memory_reservation >> 20).next_multiple_of(1024)).filter(|&mib| mib > 3072);
        mib.filter(|_| self.memory == 0).and_then(|mib| (mib + 1024).try_into().ok())
    }

    pub(crate) fn disk_mib(&self) -> Result<Option<u64>> {
        if let Some(name) = self.storage_opt.keys().find(|name| *name != "size") {
            return Err(Error::refused(format_args!("the storage option {name:.64}"), ""));
        }
        self.storage_opt.get("size").map(|text| Ok(size("StorageOpt", text)? >> 20)).transpose()
    }

    fn check_rest(&self) -> Result<()> {
        let mut rest = self.rest.clone();
        if rest.get("DeviceRequests").is_some_and(|it| !is_zero(it)) {
            return Err(Error::refused("GPUs (HostConfig.DeviceRequests)", "a microVM has none"));
        }
        for device in &self.devices {
            let paths = ["PathOnHost", "PathInContainer"]
                .map(|it| device.get(it).and_then(|it| it.as_str()));
            if !DEVICES.iter().any(|&known| paths == [Some(known); 2]) {
                let path = paths[0].unwrap_or_default();
                return Err(Error::refused(
                    format_args!("the device {path:.100}"),
                    "a microVM has none of its host's",
                ));
            }
        }
        // The client writes the first. Commands never swap by themselves, so any limit on that holds.
        for field in ["ContainerIDFile", "MemorySwap", "MemorySwappiness"] {
            rest.remove(field);
        }
        rest.retain(|field, value| {
            !HARMLESS.iter().any(|(name, all)| name == field && all.iter().any(|it| value == it))
        });
        refuse_rest("HostConfig.", &rest)
    }

    fn capabilities(&self) -> Result<u64> {
        let (added, dropped) = (capabilities(&self.cap_add)?, capabilities(&self.cap_drop)?);
        Ok(match added {
            _ if self.privileged => ALL,
            ALL => ALL & !dropped,
            _ => USUAL & !dropped | added,
        })
    }

    fn forbids_new_privileges(&self) -> Result<bool> {
        self.security_opt.iter().try_fold(false, |so_far, option| {
            match &*option.replacen(':', "=", 1) {
                "no-new-privileges" | "no-new-privileges=true" => Ok(true),
                // A guest has no such confinement to lift.
                "no-new-privileges=false"
                | "seccomp=unconfined"
                | "apparmor=unconfined"
                | "label=disable" => Ok(so_far),
                _ => Err(Error::refused(format_args!("the security option {option:.40}"), "")),
            }
        })
    }

    fn restart(&self) -> Result<Restart> {
        match &*self.restart_policy.name {
            "" | "no" => Ok(Restart::Never),
            _ if self.auto_remove => {
                Err(Error::invalid("can't create 'AutoRemove' container with restart policy"))
            }
            "always" | "unless-stopped" => Ok(Restart::Always),
            "on-failure" => Ok(Restart::OnFailure(self.restart_policy.maximum_retry_count)),
            other => Err(Error::invalid(format!("invalid restart policy '{other:.64}'"))),
        }
    }
}

fn host(entry: &str) -> Result<(String, String)> {
    match entry.split_once('=').or(entry.split_once(':')) {
        Some((_, "host-gateway")) => {
            Err(Error::refused("host-gateway", "a microVM cannot reach its client's host"))
        }
        Some((name, address)) => Ok((address.trim_matches(['[', ']']).into(), name.into())),
        None => Err(Error::invalid(format!("an extra host is NAME:ADDRESS, not {entry:.100}"))),
    }
}

impl Ulimit {
    fn numbers(&self) -> Result<(u8, i64, i64)> {
        let number = RESOURCES.split(' ').zip(0..).find(|(name, _)| *name == self.name);
        let unknown = || Error::invalid(format!("invalid ulimit type: {:.64}", self.name));
        number.map(|(_, number)| (number, self.soft, self.hard)).ok_or_else(unknown)
    }
}

impl LogConfig {
    fn bytes(&self) -> Result<Option<u64>> {
        if !["", "json-file", "local"].contains(&&*self.r#type) {
            return Err(Error::refused(format_args!("the logging driver {:.64}", self.r#type), ""));
        }
        if let Some(name) =
            self.config.keys().find(|name| !["max-size", "max-file"].contains(&&***name))
        {
            return Err(Error::refused(format_args!("the logging option {name:.64}"), ""));
        }
        let files = self.config.get("max-file").map_or(Ok(1), |text| size("max-file", text))?;
        let each = self.config.get("max-size").map(|text| size("max-size", text)).transpose()?;
        Ok(each.map(|bytes| bytes.saturating_mul(files)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::parse_json;

    fn main_of(json: &str) -> Result<Main> {
        parse_json::<HostConfig>(json.as_bytes())?.main(false)
    }

    #[test]
    fn capabilities_are_dockers() {
        let kept = |json| ALL & !main_of(json).unwrap().dropped_capabilities;
        assert_eq!(kept("{}").count_ones(), 14);
        assert_eq!(kept(r#"{"CapAdd": ["cap_sys_admin"], "CapDrop": ["ALL"]}"#), 1 << 21);
        assert_eq!(kept(r#"{"CapAdd": ["ALL"], "CapDrop": ["BPF"]}"#), ALL - (1 << 39));
    }

    #[test]
    fn what_cannot_be_honoured_is_named() {
        for (json, name) in [
            (r#"{"DeviceRequests": [{"Count": -1}]}"#, "GPUs"),
            (r#"{"Devices": [{"PathOnHost": "/dev/kvm"}]}"#, "/dev/kvm"),
            (r#"{"PidMode": "host", "IpcMode": "private"}"#, "PidMode"),
            (r#"{"SecurityOpt": ["seccomp={}"]}"#, "seccomp"),
            (r#"{"LogConfig": {"Config": {"max-size": "big"}}}"#, "max-size"),
        ] {
            let message = main_of(json).unwrap_err().message;
            assert!(message.contains(name), "{message}");
        }
    }
}
