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
    fn bytes_are_read_in_either_alphabet() {
        for json in [r#"{"pty":"+/8="}"#, r#"{"pty":"-_8"}"#] {
            assert_eq!(serde_json::from_str::<Input>(json).unwrap(), Input::Pty(vec![0xfb, 0xff]));
        }
    }
}
