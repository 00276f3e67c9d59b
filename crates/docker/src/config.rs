//! Docker's `Config`, which a container and an image both have.

use std::collections::BTreeMap;

use coppice_protocol::api::StringMap;
use coppice_protocol::container::{HealthCheck, HealthTiming};
use coppice_protocol::control::DEFAULT_PATH;
use coppice_protocol::envd::Empty;
use coppice_protocol::images::{self, Details};
use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{Error, Result};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Config {
    pub(crate) hostname: String,
    pub(crate) user: String,
    pub(crate) working_dir: String,
    pub(crate) image: String,
    attach_stdin: bool,
    attach_stdout: bool,
    attach_stderr: bool,
    pub(crate) tty: bool,
    pub(crate) open_stdin: bool,
    pub(crate) stdin_once: bool,
    env: Vec<String>,
    #[serde(deserialize_with = "words")]
    cmd: Option<Vec<String>>,
    #[serde(deserialize_with = "words")]
    entrypoint: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    healthcheck: Option<Healthcheck>,
    pub(crate) exposed_ports: BTreeMap<String, Empty>,
    pub(crate) volumes: BTreeMap<String, Empty>,
    pub(crate) labels: StringMap,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) stop_signal: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) stop_timeout: Option<i64>,
    shell: Vec<String>,
    on_build: Vec<String>,
    pub(crate) network_disabled: bool,
    /// It means something only on Windows.
    args_escaped: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Healthcheck {
    test: Vec<String>,
    #[serde(flatten)]
    timing: HealthTiming,
}

/// A list, or one word for a list of one.
pub(crate) fn words<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Words {
        One(String),
        Many(Option<Vec<String>>),
    }
    Words::deserialize(from).map(|words| match words {
        Words::One(word) => Some(vec![word]),
        Words::Many(words) => words,
    })
}

/// `NAME=VALUE` sets a variable, and `NAME` unsets it.
pub(crate) fn variables(list: &[String]) -> StringMap {
    let mut all = StringMap::new();
    for entry in list {
        match entry.split_once('=') {
            Some((name, value)) => all.insert(name.into(), value.into()),
            None => all.remove(entry),
        };
    }
    all
}

pub(crate) fn given(text: &str) -> Option<String> {
    Some(text.to_owned()).filter(|text| !text.is_empty())
}

impl Config {
    /// Takes from `base` what it does not set itself, by Docker's rules.
    pub(crate) fn inherit(&mut self, base: Self) {
        for (own, other) in [
            (&mut self.user, base.user),
            (&mut self.working_dir, base.working_dir),
            (&mut self.stop_signal, base.stop_signal),
        ] {
            *own = given(own).unwrap_or(other);
        }
        let path = format!("PATH={DEFAULT_PATH}");
        let env = variables(&[vec![path], base.env, self.env.clone()].concat());
        self.env = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        // An entry point of its own also drops the base's command.
        if self.entrypoint.as_ref().is_none_or(Vec::is_empty) {
            self.cmd = self.cmd.take().filter(|cmd| !cmd.is_empty()).or(base.cmd);
            self.entrypoint = self.entrypoint.take().or(base.entrypoint);
        }
        self.entrypoint.take_if(|words| *words == [""]);
        self.exposed_ports.extend(base.exposed_ports);
        self.volumes.extend(base.volumes);
        self.labels = base.labels.into_iter().chain(self.labels.clone()).collect();
        if self.shell.is_empty() {
            self.shell = base.shell;
        }
        let Some(other) = base.healthcheck else { return };
        let Healthcheck { test, timing } = self.healthcheck.get_or_insert_default();
        if test.is_empty() {
            *test = other.test;
        }
        let or = |own: u64, other: u64| if own == 0 { other } else { own };
        *timing = HealthTiming {
            interval: or(timing.interval, other.timing.interval),
            timeout: or(timing.timeout, other.timing.timeout),
            start_period: or(timing.start_period, other.timing.start_period),
            start_interval: or(timing.start_interval, other.timing.start_interval),
            retries: if timing.retries == 0 { other.timing.retries } else { timing.retries },
        };
    }

    pub(crate) fn env(&self) -> StringMap {
        variables(&self.env)
    }

    pub(crate) fn command(&self) -> Vec<String> {
        self.entrypoint.iter().chain(&self.cmd).flatten().cloned().collect()
    }

    pub(crate) fn health_check(&self) -> Result<Option<HealthCheck>> {
        let Some(Healthcheck { test, timing }) = self.healthcheck.clone() else { return Ok(None) };
        if test.first().is_none_or(|kind| kind == "NONE") {
            return Ok(None);
        }
        let unknown =
            || Error::invalid("a health check is NONE, or CMD or CMD-SHELL and a command");
        let command = images::health_command(&test, &self.shell).ok_or_else(unknown)?;
        let times = [timing.interval, timing.timeout, timing.start_period, timing.start_interval];
        if times.iter().any(|nanos| (1..1_000_000).contains(nanos)) {
            return Err(Error::invalid("a time in Healthcheck cannot be less than 1ms"));
        }
        Ok(Some(HealthCheck { command, timing }))
    }
}

impl From<images::Config> for Config {
    fn from(image: images::Config) -> Self {
        let Details { labels, ports, volumes, stop_signal, health: timing } = image.details;
        let some = |words: Vec<String>| Some(words).filter(|words| !words.is_empty());
        Self {
            user: image.user.unwrap_or_default(),
            working_dir: image.workdir.unwrap_or_default(),
            env: image.env.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            cmd: some(image.cmd),
            entrypoint: some(image.entrypoint),
            healthcheck: some(image.healthcheck).map(|test| Healthcheck { test, timing }),
            exposed_ports: ports.into_iter().map(|port| (port, Empty {})).collect(),
            volumes: volumes.into_iter().map(|path| (path, Empty {})).collect(),
            labels,
            stop_signal: stop_signal.unwrap_or_default(),
            shell: image.shell,
            on_build: image.on_build,
            ..Self::default()
        }
    }
}

impl From<Config> for images::Config {
    fn from(config: Config) -> Self {
        let (env, Healthcheck { test, timing }) =
            (config.env(), config.healthcheck.unwrap_or_default());
        let details = Details {
            labels: config.labels,
            ports: config.exposed_ports.into_keys().collect(),
            volumes: config.volumes.into_keys().collect(),
            stop_signal: given(&config.stop_signal),
            health: timing,
        };
        Self {
            env,
            user: given(&config.user),
            workdir: given(&config.working_dir),
            entrypoint: config.entrypoint.unwrap_or_default(),
            cmd: config.cmd.unwrap_or_default(),
            shell: config.shell,
            on_build: config.on_build,
            healthcheck: test,
            details,
            ..Self::default()
        }
    }
}

/// Linux's, from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
    CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
pub(crate) const SIGKILL: i32 = 9;

/// The guest's number for a signal, which is not that of a Mac.
pub(crate) fn signal(text: &str) -> Result<i32> {
    let name = text.to_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let real_time = |(prefix, base): (&str, i32)| match name.strip_prefix(prefix)? {
        "" => Some(base),
        offset => Some(base + i32::from(offset.parse::<i8>().ok()?)),
    };
    let named =
        SIGNALS.split(' ').zip(1..).find_map(|(known, number)| (known == name).then_some(number));
    let number = named
        .or(name.parse().ok())
        .or([("RTMIN", 34), ("RTMAX", 64)].into_iter().find_map(real_time));
    number
        .filter(|it| (1..=64).contains(it))
        .ok_or_else(|| Error::invalid(format!("invalid signal: {text:.64}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::parse_json;

    #[test]
    fn the_command_is_merged_as_in_docker() {
        for (own, command) in [
            ("{}", "entry cmd"),
            (r#"{"Cmd": "own", "Entrypoint": null}"#, "entry own"),
            (r#"{"Entrypoint": ["own"]}"#, "own"),
            (r#"{"Entrypoint": [], "Cmd": []}"#, "cmd"),
            (r#"{"Entrypoint": [""], "Cmd": ["own"]}"#, "own"),
        ] {
            let mut config: Config = parse_json(own.as_bytes()).unwrap();
            config.inherit(parse_json(br#"{"Entrypoint": ["entry"], "Cmd": ["cmd"]}"#).unwrap());
            assert_eq!(config.command().join(" "), command, "{own}");
        }
    }

    #[test]
    fn signals_are_known_by_name_and_number() {
        let numbers = ["KILL", "sigterm", "10", "SIGRTMIN+3", "SYS"].map(|it| signal(it).unwrap());
        assert_eq!(numbers, [9, 15, 10, 37, 31]);
        assert_eq!(signal("0").unwrap_err().message, "invalid signal: 0");
    }
}
