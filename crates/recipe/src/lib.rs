//! What a build does, whether a Dockerfile or an SDK's steps describe it.
//!
//! A [`Recipe`] holds instructions as they were written, since their variables depend on the base
//! image. A [`State`] takes them one by one, and turns some into [`Work`] for a VM. Nothing here
//! runs a program.

mod archive;
mod context;
mod dockerfile;
mod lines;
mod mode;
mod pick;
mod scope;
mod sdk;
mod state;
mod words;
mod work;

pub use archive::Archive;
pub use context::pack_context;
pub use pick::{Packing, Pick, Placement, Written, is_tar};
pub use state::{Config, Directives, Startup, State};
pub use work::{Copy, Mount, Mounted, Run, Source, Work};

use coppice_protocol::api::StringMap;
use coppice_protocol::container::HealthTiming;

const MAX_STEPS: usize = 1000;
const MAX_STAGES: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

type Result<T> = std::result::Result<T, Error>;

fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Error(message.into()))
}

fn check_size(variables: &StringMap) -> Result<()> {
    let is_large =
        variables.len() > 4096 || variables.values().map(String::len).sum::<usize>() > 1 << 20;
    if is_large { refuse("there are more than 4096 variables, or 1 MiB of them") } else { Ok(()) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Dialect {
    Sdk,
    Docker { escape: char },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    /// Each refers only to earlier ones, or to images that it takes files from.
    pub stages: Vec<Stage>,
    /// The stage that is the result.
    pub target: usize,
    /// `CMD`, `ENTRYPOINT` and `HEALTHCHECK` are recorded, and not run.
    pub starts_nothing: bool,
    dialect: Dialect,
    /// What was given for `ARG`s.
    args: StringMap,
    /// The values of those before the first `FROM`.
    globals: StringMap,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    /// What follows `AS`, or empty. Absent for an image that only a `--from` names.
    name: Option<String>,
    /// The line of its `FROM`.
    line: usize,
    pub base: Base,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Base {
    Image(String),
    Template(String),
    /// The template of that name if there is one, and otherwise the image.
    Named(String),
    Stage(usize),
    Scratch,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// For logs and errors, which call it by `number` too.
    pub text: String,
    /// From 1: its line in a Dockerfile, or its place in a list. 0 for what comes after those.
    pub number: usize,
    /// Neither it nor a later one may come from the cache.
    pub force: bool,
    instruction: Instruction,
}

#[derive(Clone, Debug, PartialEq)]
enum Line {
    Exec(Vec<String>),
    Shell(String),
}

/// The words in these are not yet expanded.
#[derive(Clone, Debug, PartialEq)]
enum Instruction {
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
    Shell(Vec<String>),
    Run {
        line: Line,
        user: Option<String>,
        mounts: Vec<Mount>,
    },
    Copy(Copy),
    Cmd(Line),
    Entrypoint(Line),
    Ready(Option<Line>, HealthTiming),
    /// An instruction for builds that start from this stage, with its here-documents.
    OnBuild(String),
    /// This and the next three describe the image, and mean something only to a container.
    Label(Vec<(String, String)>),
    Expose(Vec<String>),
    Volume(Vec<String>),
    StopSignal(String),
    Maintainer,
}

impl Step {
    /// The stages that it takes files from.
    fn sources(&self) -> Vec<usize> {
        match &self.instruction {
            Instruction::Copy(copy) => copy.stage.into_iter().collect(),
            Instruction::Run { mounts, .. } => {
                mounts.iter().filter_map(|mount| mount.what.files()?.stage).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Recipe {
    /// Whether it comes from an SDK, whose builds get the account `user` and common tools.
    pub fn is_sdk(&self) -> bool {
        self.dialect == Dialect::Sdk
    }

    /// What its `FROM` and `--from` name besides its own stages.
    pub fn images(&self) -> impl Iterator<Item = &String> {
        self.stages.iter().filter_map(|stage| match &stage.base {
            Base::Named(name) => Some(name),
            _ => None,
        })
    }
}

impl Stage {
    /// The stages that must be built before it.
    pub fn needs(&self) -> impl Iterator<Item = usize> {
        let base = if let Base::Stage(index) = self.base { Some(index) } else { None };
        base.into_iter().chain(self.steps.iter().flat_map(Step::sources))
    }
}

/// Text as editors save it: UTF-8 or UTF-16, with or without a byte-order mark, any line ends.
pub fn decode(bytes: &[u8]) -> std::io::Result<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => str::from_utf8(bytes).ok().map(str::to_owned),
    };
    let text = text.ok_or_else(|| std::io::Error::other("it is not UTF-8: save it as UTF-8"))?;
    if text.contains('\0') {
        return Err(std::io::Error::other("it has NUL bytes, as UTF-16 has: save it as UTF-8"));
    }
    Ok(tidy(&text))
}

fn tidy(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if text.contains('\n') { text } else { text.replace('\r', "\n") }
}
