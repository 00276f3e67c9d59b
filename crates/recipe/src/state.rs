//! What a stage's instructions have set so far, and the work that follows from the next one.

use coppice_protocol::api::StringMap;
use coppice_protocol::images::Details;
use serde::{Deserialize, Serialize};

use crate::scope::Scope;
use crate::{Instruction, Line, Recipe, Result, Run, Step, Work, check_size, refuse};

/// Arguments that reach commands without an `ARG`, in either case.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

/// How an image asks for its programs to be run.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub env: StringMap,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub directives: Directives,
}

/// The part of an image's configuration that a sandbox does not use, and a build inherits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Directives {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub shell: Vec<String>,
    pub on_build: Vec<String>,
    /// A program and its arguments, or empty.
    pub healthcheck: Vec<String>,
    pub details: Details,
}

/// What runs in a template before it is saved. It is stored with the template. The first release
/// stored only the first four fields, so the others have defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Startup {
    /// A program and its arguments, or empty.
    pub start: Vec<String>,
    pub ready: Vec<String>,
    /// Docker's defaults, root and `/`, in place of a sandbox's.
    pub user: Option<String>,
    pub cwd: Option<String>,
    /// The variables of an SDK's steps, which these two commands get and a sandbox's do not.
    #[serde(default)]
    pub env: StringMap,
    /// The boot leaves out the account `user`.
    #[serde(default)]
    pub adds_no_user: bool,
    /// For builds that start from the template.
    #[serde(default)]
    pub directives: Directives,
}

impl Startup {
    pub fn runs_nothing(&self) -> bool {
        self.start.is_empty() && self.ready.is_empty()
    }
}

#[derive(Clone, Debug)]
pub struct State {
    pub config: Config,
    pub is_sdk: bool,
    pub startup: Startup,
    /// Variables that only the build has: a Dockerfile's `ARG`s, or those of an SDK's steps. They
    /// hide the image's variables of the same name.
    args: StringMap,
    /// The recipe itself has set a command. An `ENTRYPOINT` drops only an inherited one.
    has_own_cmd: bool,
}

impl State {
    pub fn new(recipe: &Recipe, config: Config, startup: Startup) -> Self {
        let mut args = recipe.args.clone();
        args.retain(|name, _| PROXIES.contains(&&*name.to_ascii_lowercase()));
        Self { config, is_sdk: recipe.is_sdk(), startup, args, has_own_cmd: false }
    }

    pub fn for_next_stage(&self) -> Self {
        Self { has_own_cmd: false, ..self.clone() }
    }

    /// The names of an SDK's variables, which sandboxes will not have.
    pub fn dropped(&self) -> Vec<&str> {
        self.args.keys().filter(|_| self.is_sdk).map(String::as_str).collect()
    }

    pub fn finish(mut self) -> (Config, Startup) {
        if self.startup.runs_nothing() {
            self.startup.env.clear();
        } else if self.is_sdk {
            self.startup.env.extend(self.args);
        } else {
            self.startup.user = self.config.user.is_none().then(|| "root".into());
            self.startup.cwd = self.config.workdir.is_none().then(|| "/".into());
        }
        self.startup.directives = self.config.directives.clone();
        (self.config, self.startup)
    }

    pub fn apply(&mut self, recipe: &Recipe, step: &Step) -> Result<Option<Work>> {
        let scope = Scope::new(&self.config, &self.args, recipe.dialect);
        match &step.instruction {
            Instruction::Arg(declared) => {
                for (name, default) in declared {
                    let scope = Scope::new(&self.config, &self.args, recipe.dialect);
                    let default = default.as_ref().map(|word| scope.word(word)).transpose()?;
                    let value = recipe.args.get(name).cloned().or(default);
                    let value = value.or_else(|| recipe.globals.get(name).cloned());
                    self.args.extend(value.map(|value| (name.clone(), value)));
                    check_size(&self.args)?;
                }
            }
            Instruction::Env(pairs) => {
                let pair = |(name, value): &(String, String)| {
                    let (name, value) = (scope.word(name)?, scope.word(value)?);
                    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                        return refuse(format!("`{name:.60}` cannot be a variable"));
                    }
                    Ok((name, value))
                };
                let pairs = pairs.iter().map(pair).collect::<Result<Vec<_>>>()?;
                for (name, value) in pairs {
                    // Without its `PATH`, a sandbox would not find what the steps installed.
                    if recipe.is_sdk() && name != "PATH" {
                        self.args.insert(name, value);
                    } else {
                        self.args.remove(&name);
                        self.config.env.insert(name, value);
                    }
                }
                check_size(&self.args)?;
                check_size(&self.config.env)?;
            }
            Instruction::Workdir(path) => {
                let (path, owner) = (scope.path(path)?, scope.user());
                self.config.workdir = Some(path.clone());
                return Ok(Some(Work::Folder { path, owner }));
            }
            Instruction::User(word) => {
                let user = scope.word(word)?;
                let account = if recipe.is_sdk() { account_for(&user)? } else { None };
                self.config.user = Some(user);
                return Ok(account);
            }
            Instruction::Shell(shell) => self.config.directives.shell.clone_from(shell),
            Instruction::OnBuild(text) => self.config.directives.on_build.push(text.clone()),
            Instruction::Run { line, user, mounts } => {
                let mounts =
                    mounts.iter().map(|mount| scope.mount(mount)).collect::<Result<_>>()?;
                let (user, cwd) = (user.clone().unwrap_or_else(|| scope.user()), scope.cwd());
                let env = self.config.env.clone().into_iter().chain(self.args.clone()).collect();
                return Ok(Some(Work::Run(Run { argv: self.argv(line), env, user, cwd, mounts })));
            }
            Instruction::Copy(copy) => return scope.copy(copy).map(|copy| Some(Work::Copy(copy))),
            Instruction::Cmd(line) if recipe.is_sdk() => self.start(self.argv(line)),
            Instruction::Cmd(line) => {
                (self.config.directives.cmd, self.has_own_cmd) = (self.argv(line), true);
                self.start_image(recipe);
            }
            Instruction::Entrypoint(line) => {
                self.config.directives.entrypoint = self.argv(line);
                self.config.directives.cmd.retain(|_| self.has_own_cmd);
                self.start_image(recipe);
            }
            Instruction::Ready(line, timing) => {
                let argv: Vec<_> = line.iter().flat_map(|line| self.argv(line)).collect();
                if !recipe.starts_nothing {
                    self.startup.ready.clone_from(&argv);
                }
                if !recipe.is_sdk() {
                    self.config.directives.healthcheck = argv;
                    self.config.directives.details.health = *timing;
                    // It checks the image's own service, if the Dockerfile names no other.
                    if line.is_some() && self.startup.start.is_empty() {
                        self.start_image(recipe);
                    }
                }
            }
            Instruction::Label(pairs) => {
                let pair =
                    |(name, value): &(String, String)| Ok((scope.word(name)?, scope.word(value)?));
                let pairs = pairs.iter().map(pair).collect::<Result<Vec<_>>>()?;
                self.config.directives.details.labels.extend(pairs);
                check_size(&self.config.directives.details.labels)?;
            }
            Instruction::Expose(words) => {
                let words =
                    words.iter().map(|word| scope.word(word)).collect::<Result<Vec<_>>>()?;
                for word in words.iter().flat_map(|word| word.split_whitespace()) {
                    self.config.directives.details.ports.extend(ports(word));
                }
            }
            Instruction::Volume(words) => {
                let paths =
                    words.iter().map(|word| scope.word(word)).collect::<Result<Vec<_>>>()?;
                self.config.directives.details.volumes.extend(paths);
            }
            Instruction::StopSignal(word) => {
                self.config.directives.details.stop_signal = Some(scope.word(word)?);
            }
            Instruction::Maintainer => {}
        }
        Ok(None)
    }

    /// Replaces the start command. The variables that an earlier build gave to its own go with it.
    fn start(&mut self, argv: Vec<String>) {
        (self.startup.start, self.startup.env) = (argv, StringMap::new());
    }

    fn start_image(&mut self, recipe: &Recipe) {
        let Directives { entrypoint, cmd, .. } = &self.config.directives;
        if !recipe.starts_nothing {
            self.start([&entrypoint[..], cmd].concat());
        }
    }

    fn argv(&self, line: &Line) -> Vec<String> {
        let shell = match &self.config.directives.shell[..] {
            _ if self.is_sdk => vec!["/bin/bash", "-l", "-c"],
            [] => vec!["/bin/sh", "-c"],
            own => own.iter().map(String::as_str).collect(),
        };
        match line {
            Line::Exec(argv) => argv.clone(),
            Line::Shell(text) => shell.into_iter().chain([&**text]).map(str::to_owned).collect(),
        }
    }
}

/// Each port of `80`, `53/udp` or `8000-8010`, with its protocol. Other words have none.
fn ports(word: &str) -> impl Iterator<Item = String> {
    let (range, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let range = first.parse::<u16>().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
    range.into_iter().flatten().map(move |port| format!("{port}/{:.4}", protocol.to_lowercase()))
}

/// The work that gives an SDK's `USER` an account. A number needs none, and every build has `root`
/// and `user`.
fn account_for(user: &str) -> Result<Option<Work>> {
    let name = user.split(':').next().unwrap_or_default();
    if ["root", "user"].contains(&name) || name.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok(None);
    }
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_-.@$".contains(c));
    if !is_plain || name.starts_with(['-', '.']) {
        return refuse(format!("`{name:.60}` cannot be the name of an account"));
    }
    Ok(Some(Work::Account(name.into())))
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

    /// Returns the last command, and what is stored with the template.
    fn build(recipe: &Recipe, config: Config, startup: Startup) -> (Run, Config, Startup) {
        let mut state = State::new(recipe, config, startup);
        let steps = recipe.stages[0].steps.iter();
        let work = steps.filter_map(|step| state.apply(recipe, step).unwrap()).last();
        let Some(Work::Run(run)) = work else { panic!("{work:?}") };
        let (config, startup) = state.finish();
        (run, config, startup)
    }

    fn map<const N: usize>(pairs: [(&str, &str); N]) -> StringMap {
        pairs.map(|(name, value)| (name.into(), value.into())).into()
    }

    #[test]
    fn the_later_of_arg_and_env_wins_in_steps_and_the_shell_is_inherited() {
        let text = "FROM a\nENV B=env\nARG A=arg B=arg C\nENV D=$A\nRUN x\nENTRYPOINT y";
        let mut recipe = Recipe::from_dockerfile(text, StringMap::new(), None).unwrap();
        recipe.starts_nothing = true;
        let mut config = Config { env: map([("A", "image"), ("C", "image")]), ..Config::default() };
        config.directives.shell = vec!["/own".into()];
        let (run, config, startup) = build(&recipe, config, Startup::default());
        assert_eq!(run.env, map([("A", "arg"), ("B", "arg"), ("C", "image"), ("D", "arg")]));
        assert_eq!(config.env, map([("A", "image"), ("B", "env"), ("C", "image"), ("D", "arg")]));
        assert_eq!(run.argv, ["/own", "x"]);
        assert_eq!(startup.directives.entrypoint, ["/own", "y"]);
        assert!(startup.runs_nothing());
    }

    #[test]
    fn the_variables_of_an_sdk_reach_steps_and_its_own_start_command() {
        let recipe = |pairs: &[&str], start: &str| {
            let steps =
                serde_json::json!([{"type": "ENV", "args": pairs}, {"type": "RUN", "args": ["x"]}]);
            let request = serde_json::json!({"steps": steps, "startCmd": start});
            Recipe::from_sdk(&serde_json::from_value(request).unwrap()).unwrap()
        };
        let image = Config { env: map([("A", "image"), ("PATH", "/p")]), ..Config::default() };
        let first = recipe(&["A", "step", "PATH", "/q:$PATH"], "serve");
        let (run, config, startup) = build(&first, image.clone(), Startup::default());
        assert_eq!(run.env, map([("A", "step"), ("PATH", "/q:/p")]));
        assert_eq!(config.env, map([("A", "image"), ("PATH", "/q:/p")]));
        assert_eq!(startup.env, map([("A", "step")]));
        assert_eq!(build(&recipe(&["A", "step"], ""), image, Startup::default()).2.env, map([]));

        let (run, _, kept) = build(&recipe(&["B", "b"], ""), config.clone(), startup.clone());
        assert_eq!((&*run.env["A"], kept.env), ("image", map([("A", "step"), ("B", "b")])));
        assert_eq!(build(&recipe(&["B", "b"], "other"), config, startup).2.env, map([("B", "b")]));
    }
}
