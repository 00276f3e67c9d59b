//! What a stage's instructions have set so far, and the work that follows from the next one.

use std::cell::Cell;

use coppice_protocol::api::StringMap;
use coppice_protocol::control::DEFAULT_PATH;
use coppice_protocol::paths::normalise;
use serde::{Deserialize, Serialize};

use crate::words::Expander;
use crate::{Dialect, Instruction, Line, Recipe, Result, Step, check_size, refuse};

/// Arguments that reach commands without an `ARG`, in either case.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

/// How an image asks for its programs to be run.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub env: StringMap,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
}

/// What runs in a template before it is saved. It is stored with the template.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Startup {
    /// A program and its arguments, or empty.
    pub start: Vec<String>,
    pub ready: Vec<String>,
    /// Docker's defaults, root and `/`, in place of a sandbox's.
    pub user: Option<String>,
    pub cwd: Option<String>,
}

#[derive(Clone, Debug)]
pub struct State {
    pub config: Config,
    pub is_sdk: bool,
    pub startup: Startup,
    args: StringMap,
    shell: Vec<String>,
    /// The recipe itself has set a command. An `ENTRYPOINT` drops only an inherited one.
    has_own_cmd: bool,
}

/// As JSON, this is the part of a step's cache key that does not come from files.
#[derive(Debug, Serialize)]
pub enum Work {
    Run(Run),
    Copy(Copy),
    Folder { path: String, owner: String },
}

#[derive(Debug, Serialize)]
pub struct Run {
    pub argv: Vec<String>,
    pub env: StringMap,
    pub user: String,
    pub cwd: Option<String>,
    pub mounts: Vec<Mount>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mount {
    /// Empty for a secret that is only a variable.
    pub target: String,
    pub what: Mounted,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Mounted {
    Secret {
        id: String,
        variable: Option<String>,
        is_required: bool,
        /// Its mode, uid and gid.
        access: [String; 3],
    },
    /// An empty folder, whose content is not kept.
    Scratch,
    Memory,
    Files(Copy),
}

impl Mounted {
    pub fn files(&self) -> Option<&Copy> {
        if let Self::Files(copy) = self { Some(copy) } else { None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Copy {
    /// Where paths are looked for: in this stage, or else in this upload, or else in the context.
    #[serde(skip)]
    pub stage: Option<usize>,
    #[serde(skip)]
    pub upload: Option<String>,
    pub sources: Vec<Source>,
    /// It ends in `/` if it must be a folder.
    pub to: String,
    /// Without one, files of a stage keep theirs, and others are root's.
    pub owner: Option<String>,
    /// Octal.
    pub mode: Option<String>,
    pub excludes: Vec<String>,
    pub keeps_parents: bool,
    /// It is an `ADD`, which unpacks archives and takes URLs.
    pub unpacks: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Source {
    /// It may have wildcards.
    Path(String),
    Text {
        name: String,
        content: String,
        expands: bool,
    },
    Url {
        url: String,
        checksum: Option<String>,
    },
}

impl State {
    pub fn new(recipe: &Recipe, config: Config, startup: Startup) -> Self {
        let shell: &[&str] =
            if recipe.is_sdk() { &["/bin/bash", "-l", "-c"] } else { &["/bin/sh", "-c"] };
        let shell = shell.iter().map(ToString::to_string).collect();
        let mut args = recipe.args.clone();
        args.retain(|name, _| PROXIES.contains(&&*name.to_ascii_lowercase()));
        Self { config, is_sdk: recipe.is_sdk(), startup, args, shell, has_own_cmd: false }
    }

    pub fn for_next_stage(&self) -> Self {
        Self { has_own_cmd: false, ..self.clone() }
    }

    pub fn finish(mut self) -> (Config, Startup) {
        if !self.is_sdk && self.startup != Startup::default() {
            self.startup.user = self.config.user.is_none().then(|| "root".into());
            self.startup.cwd = self.config.workdir.is_none().then(|| "/".into());
        }
        (self.config, self.startup)
    }

    pub fn apply(&mut self, recipe: &Recipe, step: &Step) -> Result<Option<Work>> {
        let scope = Scope { state: self, dialect: recipe.dialect, expanded: Cell::new(0) };
        match &step.instruction {
            Instruction::Arg(declared) => {
                for (name, default) in declared {
                    let scope =
                        Scope { state: self, dialect: recipe.dialect, expanded: Cell::new(0) };
                    let default = default.as_ref().map(|word| scope.word(word)).transpose()?;
                    let value = recipe.args.get(name).cloned().or(default);
                    let value = value.or_else(|| recipe.globals.get(name).cloned());
                    self.args.extend(value.map(|value| (name.clone(), value)));
                    check_size(&self.args)?;
                }
            }
            Instruction::Env(pairs) => {
                let pair = |(name, value): &(String, String)| match (
                    scope.word(name)?,
                    scope.word(value)?,
                ) {
                    (name, value)
                        if name.is_empty()
                            || name.contains(['=', '\0'])
                            || value.contains('\0') =>
                    {
                        refuse(format!("`{name:.60}` cannot be a variable"))
                    }
                    pair => Ok(pair),
                };
                let pairs = pairs.iter().map(pair).collect::<Result<Vec<_>>>()?;
                self.config.env.extend(pairs);
                check_size(&self.config.env)?;
            }
            Instruction::Workdir(path) => {
                let (path, owner) = (scope.path(path)?, scope.user());
                self.config.workdir = Some(path.clone());
                return Ok(Some(Work::Folder { path, owner }));
            }
            Instruction::User(name) => self.config.user = Some(scope.word(name)?),
            Instruction::Shell(shell) => self.shell.clone_from(shell),
            Instruction::Run { line, user, mounts } => {
                let mounts =
                    mounts.iter().map(|mount| scope.mount(mount)).collect::<Result<_>>()?;
                let (user, cwd) = (user.clone().unwrap_or_else(|| scope.user()), scope.cwd());
                let env = self.args.clone().into_iter().chain(self.config.env.clone()).collect();
                return Ok(Some(Work::Run(Run { argv: self.argv(line), env, user, cwd, mounts })));
            }
            Instruction::Copy(copy) => return scope.copy(copy).map(|copy| Some(Work::Copy(copy))),
            Instruction::Cmd(line) if recipe.is_sdk() => self.startup.start = self.argv(line),
            Instruction::Cmd(line) => {
                (self.config.cmd, self.has_own_cmd) = (self.argv(line), true);
                self.startup.start = [&*self.config.entrypoint, &self.config.cmd].concat();
            }
            Instruction::Entrypoint(line) => {
                self.config.entrypoint = self.argv(line);
                self.config.cmd.retain(|_| self.has_own_cmd);
                self.startup.start = [&*self.config.entrypoint, &self.config.cmd].concat();
            }
            Instruction::Ready(line) => {
                self.startup.ready = line.iter().flat_map(|line| self.argv(line)).collect();
                // It checks the image's own service, if the Dockerfile names no other.
                if !recipe.is_sdk() && line.is_some() && self.startup.start.is_empty() {
                    self.startup.start = [&*self.config.entrypoint, &self.config.cmd].concat();
                }
            }
            Instruction::Note => {}
        }
        Ok(None)
    }

    fn argv(&self, line: &Line) -> Vec<String> {
        match line {
            Line::Exec(argv) => argv.clone(),
            Line::Shell(text) => [&self.shell, std::slice::from_ref(text)].concat(),
        }
    }
}

/// Expands the words of one instruction.
struct Scope<'a> {
    state: &'a State,
    dialect: Dialect,
    expanded: Cell<usize>,
}

impl Scope<'_> {
    fn is_sdk(&self) -> bool {
        self.dialect == Dialect::Sdk
    }

    fn user(&self) -> String {
        let usual = if self.is_sdk() { "user" } else { "root" };
        self.state.config.user.clone().filter(|name| !name.is_empty()).unwrap_or(usual.into())
    }

    fn home(&self) -> String {
        match self.user().split(':').next() {
            Some("root" | "0") | None => "/root".into(),
            Some(name) => format!("/home/{name}"),
        }
    }

    fn cwd(&self) -> Option<String> {
        self.state.config.workdir.clone().or_else(|| (!self.is_sdk()).then(|| "/".into()))
    }

    fn expand(&self, text: &str, quotes: bool) -> Result<String> {
        let variable = |name: &str| {
            let known = self.state.config.env.get(name).or(self.state.args.get(name)).cloned();
            known.or_else(|| match name {
                "PATH" => Some(DEFAULT_PATH.into()),
                "HOME" if self.is_sdk() => Some(self.home()),
                _ => None,
            })
        };
        let escape = if let Dialect::Docker { escape } = self.dialect { escape } else { '\\' };
        let text = Expander { variable: &variable, escape, quotes }.expand(text)?;
        self.expanded.update(|bytes| bytes + text.len());
        if self.expanded.get() > 32 << 20 {
            refuse("it expands to more than 32 MiB")
        } else {
            Ok(text)
        }
    }

    fn word(&self, word: &str) -> Result<String> {
        self.expand(word, !self.is_sdk())
    }

    /// Absolute, with no `.` or `..`.
    fn path(&self, word: &str) -> Result<String> {
        let path = self.word(word)?;
        let whole = match path.strip_prefix('~').filter(|_| self.is_sdk()) {
            _ if path.starts_with('/') => path.clone(),
            Some(rest) => format!("{}/{rest}", self.home()),
            None => format!("{}/{path}", self.cwd().unwrap_or_else(|| self.home())),
        };
        Ok(format!("/{}", normalise(whole.as_ref()).display()))
    }

    fn mount(&self, Mount { target, what }: &Mount) -> Result<Mount> {
        let target = if target.is_empty() { String::new() } else { self.path(target)? };
        let what = if let Mounted::Files(copy) = what {
            Mounted::Files(self.copy(copy)?)
        } else {
            what.clone()
        };
        Ok(Mount { target, what })
    }

    fn copy(&self, copy: &Copy) -> Result<Copy> {
        let optional =
            |word: &Option<String>| word.as_ref().map(|word| self.word(word)).transpose();
        let source = |source: &Source| {
            Ok(match source {
                // The SDK has matched it as it is.
                Source::Path(_) if self.is_sdk() => source.clone(),
                Source::Path(word) => match self.word(word)? {
                    url if copy.unpacks && url.contains("://") => {
                        Source::Url { url, checksum: None }
                    }
                    path => Source::Path(path),
                },
                Source::Text { name, content, expands: true } => Source::Text {
                    name: name.clone(),
                    content: self.expand(content, false)?,
                    expands: false,
                },
                Source::Text { .. } => source.clone(),
                Source::Url { url, checksum } => {
                    Source::Url { url: self.word(url)?, checksum: optional(checksum)? }
                }
            })
        };
        let is_folder = matches!(self.word(&copy.to)?.rsplit('/').next(), Some("" | "." | ".."));
        let mode = optional(&copy.mode)?;
        if let Some(mode) =
            mode.as_ref().filter(|m| !u16::from_str_radix(m, 8).is_ok_and(|m| m <= 0o7777))
        {
            return refuse(format!("the mode `{mode}` is not octal, such as 755"));
        }
        Ok(Copy {
            sources: copy.sources.iter().map(source).collect::<Result<_>>()?,
            to: self.path(&copy.to)? + if is_folder { "/" } else { "" },
            owner: optional(&copy.owner)?.or_else(|| self.is_sdk().then(|| self.user())),
            mode,
            ..copy.clone()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_reach_commands_and_stay_out_of_the_image() {
        let text = "ARG G=g\nFROM a\nARG G A=1 B=$A\nENV A=env C=$A$B D=\"$G $PATH\"\nWORKDIR x/../$G\n\
            RUN run\nCMD [\"b\"]\nENTRYPOINT [\"a\"]";
        let given = [("A".to_owned(), "2".to_owned())].into();
        let recipe = Recipe::from_dockerfile(text, given, None).unwrap();
        let config = Config { env: [("PATH".into(), "/p".into())].into(), ..Config::default() };
        let mut state = State::new(&recipe, config, Startup::default());
        let steps = recipe.stages[0].steps.iter();
        let work = steps.filter_map(|step| state.apply(&recipe, step).unwrap()).last();
        let Some(Work::Run(run)) = work else { panic!("{work:?}") };
        assert_eq!(run.env.values().collect::<Vec<_>>(), ["env", "2", "22", "g /p", "g", "/p"]);
        assert_eq!((run.cwd.as_deref(), &*run.user), (Some("/g"), "root"));
        assert_eq!(state.config.env.keys().collect::<Vec<_>>(), ["A", "C", "D", "PATH"]);
        assert_eq!(state.startup.start, ["a", "b"]);
    }
}
