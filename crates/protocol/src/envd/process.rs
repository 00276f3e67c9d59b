//! The messages of the `process.Process` service.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Empty, json};

/// A method's path is this and its name.
pub const SERVICE: &str = "/process.Process/";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: Size,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

impl From<u32> for Selector {
    fn from(pid: u32) -> Self {
        Self::Pid(pid)
    }
}

/// `Start`, which streams [`EventResponse`]s.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StartRequest {
    pub process: Config,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pty: Option<Pty>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    /// True if absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdin: Option<bool>,
    /// Coppice's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exec: Option<Exec>,
}

/// Starts a command as `docker exec` does: only beside a main process, and with a failed call if
/// the program cannot be run.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Exec {
    /// It keeps the capabilities that the container has dropped.
    pub privileged: bool,
}

/// `Connect`, which streams [`EventResponse`]s, and `CloseStdin`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SelectRequest {
    pub process: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventResponse {
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Start { pid: u32 },
    Data(Output),
    End(End),
    Keepalive(Empty),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Output {
    Stdout(#[serde(with = "json::base64")] Vec<u8>),
    Stderr(#[serde(with = "json::base64")] Vec<u8>),
    Pty(#[serde(with = "json::base64")] Vec<u8>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct End {
    /// -1 after death by a signal.
    pub exit_code: i32,
    pub exited: bool,
    /// Such as `exit status 1` or `signal: killed`.
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Linux's numbers for the signals that [`End::status`] describes in words.
const SIGNALS: [(i32, &str); 12] = [
    (1, "hangup"),
    (2, "interrupt"),
    (3, "quit"),
    (4, "illegal instruction"),
    (6, "aborted"),
    (7, "bus error"),
    (8, "floating point exception"),
    (9, "killed"),
    (11, "segmentation fault"),
    (13, "broken pipe"),
    (14, "alarm clock"),
    (15, "terminated"),
];

impl End {
    pub fn describe_signal(signal: i32) -> String {
        match SIGNALS.iter().find(|(number, _)| *number == signal) {
            Some((_, words)) => format!("signal: {words}"),
            None => format!("signal: signal {signal}"),
        }
    }

    /// The status that a shell would give.
    pub fn shell_status(&self) -> u8 {
        let signal = (1..=64).find(|&it| !self.exited && Self::describe_signal(it) == self.status);
        u8::try_from(signal.map_or(self.exit_code, |signal| 128 + signal)).unwrap_or(u8::MAX)
    }
}

/// The answer to `List`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListResponse {
    pub processes: Vec<Info>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Info {
    pub config: Config,
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}

/// `Update`: resizes a terminal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpdateRequest {
    pub process: Selector,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pty: Option<Pty>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(#[serde(with = "json::base64")] Vec<u8>),
    Pty(#[serde(with = "json::base64")] Vec<u8>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SendInputRequest {
    pub process: Selector,
    pub input: Input,
}

/// One message of the client stream `StreamInput`. `Start` comes first.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInputRequest {
    Start { process: Selector },
    Data { input: Input },
    Keepalive(Empty),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Term,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SendSignalRequest {
    pub process: Selector,
    pub signal: Signal,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_have_the_json_form_of_protobuf() {
        for (event, json) in [
            (Event::Start { pid: 7 }, r#"{"start":{"pid":7}}"#),
            (Event::Data(Output::Stdout(b"hi\n".into())), r#"{"data":{"stdout":"aGkK"}}"#),
            (Event::Keepalive(Empty {}), r#"{"keepalive":{}}"#),
        ] {
            assert_eq!(serde_json::to_string(&event).unwrap(), json);
            assert_eq!(serde_json::from_str::<Event>(json).unwrap(), event);
        }
    }

    #[test]
    fn statuses_are_those_of_a_shell() {
        for (exit_code, status, expected) in [
            (3, "exit status 3", 3),
            (-1, "signal: interrupt", 130),
            (-1, "signal: killed", 137),
            (-1, "signal: segmentation fault", 139),
            (-1, "signal: signal 40", 168),
            (-1, "", 255),
        ] {
            let end = End { exit_code, status: status.into(), ..End::default() };
            assert_eq!(end.shell_status(), expected, "{status}");
        }
    }

    #[test]
    fn bytes_are_read_in_either_alphabet() {
        for json in [r#"{"pty":"+/8="}"#, r#"{"pty":"-_8"}"#] {
            assert_eq!(serde_json::from_str::<Input>(json).unwrap(), Input::Pty(vec![0xfb, 0xff]));
        }
    }
}
