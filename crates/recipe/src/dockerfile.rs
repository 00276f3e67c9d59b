//! Reads a Dockerfile. Every error names its line.

use coppice_protocol::api::StringMap;
use coppice_protocol::container::HealthTiming;
use coppice_protocol::templates::architecture;

use crate::lines::{self, Written};
use crate::words::{Expander, split};
use crate::{
    Base, Copy, Dialect, Error, Instruction, Line, MAX_STAGES, MAX_STEPS, Mount, Mounted, Recipe,
    Result, Source, Stage, Step, refuse,
};

const MAX_TEXT: usize = 2 << 20;
const SCRIPT: &str = "/dev/.coppice-script";

struct Reader<'a> {
    recipe: &'a mut Recipe,
    escape: char,
    /// The stage that is being read, which is not yet in the recipe.
    current: Option<Stage>,
    /// How many of the recipe's stages come before the one that is being read.
    earlier: usize,
}

impl Recipe {
    pub fn from_dockerfile(text: &str, args: StringMap, target: Option<&str>) -> Result<Self> {
        if text.len() > MAX_TEXT {
            return refuse("a Dockerfile may have 2 MiB");
        }
        let text = crate::tidy(text);
        let escape = lines::escape_of(&text);
        let written = lines::cut(&text, escape)?;
        if written.len() > MAX_STEPS {
            return refuse(format!("a build may have {MAX_STEPS} steps, not {}", written.len()));
        }
        let mut recipe = Self {
            stages: Vec::new(),
            target: 0,
            starts_nothing: false,
            dialect: Dialect::Docker { escape },
            args,
            globals: platform(),
        };
        let mut reader = Reader { recipe: &mut recipe, escape, current: None, earlier: 0 };
        for instruction in &written {
            let at_line = |Error(why)| Error(format!("line {}: {why}", instruction.line));
            reader.read(instruction).map_err(at_line)?;
        }
        reader.end_stage();
        let last = match target {
            Some(name) => {
                reader.stage_named(name).ok_or_else(|| format!("there is no stage `{name}`"))
            }
            None => reader.recipe.stages.len().checked_sub(1).ok_or("there is no FROM".into()),
        };
        recipe.target = last.map_err(Error)?;
        recipe.stages.truncate(recipe.target + 1);
        recipe.check_stages().map(|()| recipe)
    }

    /// The steps that the `ONBUILD` instructions of its base add at the start of a stage. The
    /// images that they take files from become stages.
    pub fn triggered(&mut self, index: usize, triggers: &[String]) -> Result<Vec<Step>> {
        let (Dialect::Docker { escape }, Stage { name: name @ Some(_), line, base, .. }) =
            (self.dialect, &self.stages[index])
        else {
            return Ok(Vec::new());
        };
        if triggers.len() > MAX_STEPS || triggers.iter().map(String::len).sum::<usize>() > MAX_TEXT
        {
            return refuse(format!("line {line}: the image has too many ONBUILD instructions"));
        }
        let line = *line;
        let stage = Stage { name: name.clone(), line, base: base.clone(), steps: Vec::new() };
        let mut reader = Reader { recipe: self, escape, current: Some(stage), earlier: index };
        for trigger in triggers {
            let mut read = || match &lines::cut(trigger, '\\')?[..] {
                [only] if only.trigger.is_none() => {
                    check_trigger(only).and_then(|()| reader.read(only))
                }
                _ => refuse("it must be one instruction"),
            };
            read().map_err(|why| Error(format!("line {line}: ONBUILD {trigger:.60}: {why}")))?;
        }
        let steps = reader.current.into_iter().flat_map(|stage| stage.steps);
        let named =
            |step: Step| Step { text: format!("ONBUILD {}", step.text), number: line, ..step };
        let steps = steps.map(named).collect();
        self.check_stages().map(|()| steps)
    }

    fn check_stages(&self) -> Result<()> {
        match self.stages.len() {
            ..=MAX_STAGES => Ok(()),
            _ => refuse(format!("a build may have {MAX_STAGES} stages")),
        }
    }
}

fn check_trigger(written: &Written) -> Result<()> {
    match &*written.keyword {
        "" => refuse("ONBUILD needs an instruction"),
        word @ ("FROM" | "MAINTAINER" | "ONBUILD") => {
            refuse(format!("{word} cannot follow ONBUILD"))
        }
        _ => Ok(()),
    }
}

/// The arguments that every build has.
fn platform() -> StringMap {
    let both = format!("linux/{}", architecture());
    let values = [("OS", "linux"), ("ARCH", architecture()), ("PLATFORM", &both)];
    let pairs = |side| values.map(|(what, value)| (format!("{side}{what}"), value.to_owned()));
    ["BUILD", "TARGET"].into_iter().flat_map(pairs).collect()
}

fn line_of(text: &str) -> Line {
    serde_json::from_str(text).map_or_else(|_| Line::Shell(text.to_owned()), Line::Exec)
}

impl Reader<'_> {
    fn end_stage(&mut self) {
        self.recipe.stages.extend(self.current.take());
        self.earlier = self.recipe.stages.len();
    }

    /// The index and name of each earlier stage that a `FROM` began.
    fn names(&self) -> impl DoubleEndedIterator<Item = (usize, &String)> {
        let earlier = self.recipe.stages[..self.earlier].iter().enumerate();
        earlier.filter_map(|(index, stage)| Some((index, stage.name.as_ref()?)))
    }

    fn stage_named(&self, name: &str) -> Option<usize> {
        let found = self.names().rfind(|(_, known)| known.eq_ignore_ascii_case(name));
        found.filter(|_| !name.is_empty()).map(|(index, _)| index)
    }

    fn expand_global(&self, word: &str) -> Result<String> {
        let variable = |name: &str| self.recipe.globals.get(name).cloned();
        Expander { variable: &variable, escape: self.escape, quotes: true }.expand(word)
    }

    /// The stage that `--from` names. An image becomes a stage with no steps.
    fn source_stage(&mut self, from: &str) -> Result<usize> {
        let from = self.expand_global(from)?;
        if let Ok(number) = from.parse::<usize>() {
            let stage = self.names().nth(number).map(|(index, _)| index);
            return stage.ok_or_else(|| Error(format!("there is no earlier stage {number}")));
        }
        let own = self.current.as_ref().and_then(|stage| stage.name.as_ref());
        if own.is_some_and(|own| own.eq_ignore_ascii_case(&from)) {
            return refuse(format!("the stage `{from}` cannot copy from itself"));
        }
        let image =
            Stage { name: None, line: 0, base: Base::Named(from.clone()), steps: Vec::new() };
        let known = self.stage_named(&from).or(self.recipe.stages.iter().position(|s| *s == image));
        Ok(known.unwrap_or_else(|| {
            self.recipe.stages.push(image);
            self.recipe.stages.len() - 1
        }))
    }

    fn read(&mut self, written: &Written) -> Result<()> {
        let Written { keyword, rest, .. } = written;
        let words = split(rest, self.escape);
        let instruction = match &**keyword {
            _ if let Some(text) = &written.trigger => {
                check_trigger(written).map(|()| Instruction::OnBuild(text.clone()))?
            }
            "MAINTAINER" => Instruction::Maintainer,
            "EXPOSE" => Instruction::Expose(words),
            "STOPSIGNAL" => Instruction::StopSignal(rest.clone()),
            "VOLUME" => Instruction::Volume(serde_json::from_str(rest).unwrap_or(words)),
            "LABEL" if words.is_empty() => Instruction::Label(Vec::new()),
            "LABEL" => Instruction::Label(variables(keyword, rest, &words)?),
            "ADD" | "ARG" | "CMD" | "COPY" | "ENTRYPOINT" | "ENV" | "FROM" | "HEALTHCHECK"
            | "RUN" | "SHELL" | "USER" | "WORKDIR"
                if words.is_empty() =>
            {
                return refuse(format!("{keyword} needs an argument"));
            }
            "FROM" => return self.begin_stage(written, &words),
            "ARG" => {
                let declare = |word: &String| match word.split_once('=') {
                    Some((name, default)) => (name.to_owned(), Some(default.to_owned())),
                    None => (word.clone(), None),
                };
                Instruction::Arg(words.iter().map(declare).collect())
            }
            "ENV" => Instruction::Env(variables(keyword, rest, &words)?),
            "WORKDIR" => Instruction::Workdir(rest.clone()),
            "USER" => Instruction::User(rest.clone()),
            "SHELL" => match line_of(rest) {
                Line::Exec(shell) if !shell.is_empty() => Instruction::Shell(shell),
                _ => return refuse(r#"SHELL needs a JSON list, such as ["/bin/bash", "-c"]"#),
            },
            "CMD" => Instruction::Cmd(line_of(rest)),
            "ENTRYPOINT" => Instruction::Entrypoint(line_of(rest)),
            "HEALTHCHECK" => match &*words[0].to_ascii_uppercase() {
                "NONE" => Instruction::Ready(None, HealthTiming::default()),
                "CMD" if words.len() > 1 => Instruction::Ready(
                    Some(line_of(rest[3..].trim())),
                    health_timing(&written.flags)?,
                ),
                _ => return refuse("HEALTHCHECK needs NONE, or CMD and a command"),
            },
            "RUN" => self.run(written, &words)?,
            "COPY" | "ADD" => Instruction::Copy(self.copy(written, words)?),
            _ => return refuse(format!("the instruction {keyword:.40} is not supported")),
        };
        match (&mut self.current, instruction) {
            (Some(stage), instruction) => {
                let prefix = if written.trigger.is_some() { "ONBUILD " } else { "" };
                let text = format!("{prefix}{keyword} {rest:.200}");
                stage.steps.push(Step { text, number: written.line, force: false, instruction });
            }
            (None, Instruction::Arg(declared)) => {
                for (name, default) in declared {
                    let default = default.map(|word| self.expand_global(&word)).transpose()?;
                    let value = self.recipe.args.get(&name).cloned().or(default);
                    self.recipe.globals.extend(value.map(|value| (name, value)));
                    crate::check_size(&self.recipe.globals)?;
                }
            }
            (None, _) => return refuse(format!("{keyword} comes before any FROM")),
        }
        Ok(())
    }

    fn begin_stage(&mut self, written: &Written, words: &[String]) -> Result<()> {
        for (flag, value) in &written.flags {
            let platform = self.expand_global(value)?.to_ascii_lowercase().replace('-', "_");
            let is_ours = platform
                .split('/')
                .any(|part| [architecture(), std::env::consts::ARCH].contains(&part));
            if flag != "platform" || !is_ours {
                return refuse(format!("--{flag}={value} is not supported on {}", architecture()));
            }
        }
        let (image, name) = match words {
            [image] => (image, ""),
            [image, word, name] if word.eq_ignore_ascii_case("as") => (image, &**name),
            _ => return refuse("FROM needs an image, and may end in AS and a name"),
        };
        self.end_stage();
        let image = self.expand_global(image)?;
        let base = match self.stage_named(&image) {
            Some(index) => Base::Stage(index),
            None if image.is_empty() => return refuse("the name of the image is empty"),
            None if image == "scratch" => Base::Scratch,
            None => Base::Named(image),
        };
        let (name, line) = (Some(name.to_owned()), written.line);
        self.current = Some(Stage { name, line, base, steps: Vec::new() });
        Ok(())
    }

    fn run(&mut self, written: &Written, words: &[String]) -> Result<Instruction> {
        let mut mounts = Vec::new();
        for (flag, value) in &written.flags {
            match (&**flag, &**value) {
                ("mount", options) => mounts.push(self.mount(options)?),
                // The VM is the step's host, so both modes give it the same network.
                ("network", "default" | "host") | ("security", _) => {}
                _ => return refuse(format!("RUN --{flag}={value} is not supported")),
            }
        }
        let is_alone = words.len() == 1 || words.len() == 2 && ["<<", "<<-"].contains(&&*words[0]);
        let line = match &written.documents[..] {
            [] => line_of(&written.rest),
            [only] if is_alone && only.content.starts_with("#!") => {
                let source = Source::Text {
                    name: "script".into(),
                    content: only.content.clone(),
                    expands: false,
                };
                let copy =
                    Copy { sources: vec![source], mode: Some("755".into()), ..Copy::default() };
                mounts.push(Mount { target: SCRIPT.into(), what: Mounted::Files(copy) });
                Line::Exec(vec![SCRIPT.into()])
            }
            [only] if is_alone => Line::Shell(only.content.clone()),
            documents => {
                let bodies = documents.iter().map(|d| format!("\n{}{}", d.content, d.name));
                Line::Shell(written.rest.clone() + &bodies.collect::<String>())
            }
        };
        if line == Line::Exec(Vec::new()) {
            return refuse("RUN needs a command");
        }
        Ok(Instruction::Run { line, user: None, mounts })
    }

    fn mount(&mut self, options: &str) -> Result<Mount> {
        const KNOWN: &str = "type target dst destination source src from id env required mode uid \
            gid sharing ro readonly rw readwrite size";
        let pairs = options.split(',').map(|pair| pair.split_once('=').unwrap_or((pair, "true")));
        if let Some((key, _)) = pairs.clone().find(|(key, _)| !KNOWN.split(' ').any(|k| k == *key))
        {
            return refuse(format!("--mount has no option `{key}`"));
        }
        let get = |keys: &[&str]| {
            pairs.clone().find(|(key, _)| keys.contains(key)).map(|(_, value)| value.to_owned())
        };
        let (mut target, source) =
            (get(&["target", "dst", "destination"]), get(&["source", "src"]));
        let what = match get(&["type"]).as_deref().unwrap_or("bind") {
            "secret" => {
                let last = target.as_ref().and_then(|path| path.rsplit('/').next()).map(Into::into);
                let id = get(&["id"]).or(source).or(last);
                let id = id.ok_or_else(|| Error("a secret needs an id".into()))?;
                let variable = get(&["env"]);
                let usual =
                    if variable.is_some() { String::new() } else { format!("/run/secrets/{id}") };
                target.get_or_insert(usual);
                Mounted::Secret {
                    id,
                    variable,
                    access: [("mode", "0400"), ("uid", "0"), ("gid", "0")]
                        .map(|(key, usual)| get(&[key]).unwrap_or(usual.into())),
                    is_required: get(&["required"]).is_some_and(|v| v != "false"),
                }
            }
            "cache" if get(&["from"]).is_none() => Mounted::Scratch,
            "tmpfs" => Mounted::Memory,
            "bind" => Mounted::Files(Copy {
                stage: get(&["from"]).map(|from| self.source_stage(&from)).transpose()?,
                sources: vec![Source::Path(source.unwrap_or_else(|| ".".into()))],
                ..Copy::default()
            }),
            _ => return refuse(format!("--mount={options} is not supported")),
        };
        Ok(Mount { target: target.ok_or_else(|| Error("--mount needs a target".into()))?, what })
    }

    fn copy(&mut self, written: &Written, words: Vec<String>) -> Result<Copy> {
        let (keyword, is_add) = (&written.keyword, written.keyword == "ADD");
        let mut copy = Copy { is_add, ..Copy::default() };
        let mut checksum = None;
        for (flag, value) in &written.flags {
            match &**flag {
                "from" if !is_add => copy.stage = Some(self.source_stage(value)?),
                "chown" => copy.owner = Some(value.clone()),
                "chmod" => copy.mode = Some(value.clone()),
                "parents" => copy.keeps_parents = switch(flag, value)?,
                "exclude" => copy.excludes.push(value.clone()),
                "checksum" if is_add => checksum = Some(value.clone()),
                "unpack" if is_add => copy.unpacks = Some(switch(flag, value)?),
                // `--link` only changes how Docker caches, so it is accepted and ignored.
                "link" => {}
                _ => return refuse(format!("{keyword} --{flag} is not supported")),
            }
        }
        let mut words = serde_json::from_str(&written.rest).unwrap_or(words);
        copy.to = words.pop().filter(|_| !words.is_empty()).unwrap_or_default();
        if copy.to.is_empty() {
            return refuse(format!("{keyword} needs a source and a destination"));
        }
        let mut documents = written.documents.iter();
        for word in words {
            let is_url = word.contains("://") || word.starts_with("git@");
            let is_git =
                word.starts_with("git") || word.ends_with(".git") || word.contains(".git#");
            copy.sources.push(match word.starts_with("<<").then(|| documents.next()).flatten() {
                Some(d) => Source::Text {
                    name: d.name.clone(),
                    content: d.content.clone(),
                    expands: d.expands,
                },
                None if is_url && (is_git || !is_add) => {
                    return refuse(format!("{keyword} from {word} is not supported"));
                }
                None if is_url || checksum.is_some() => {
                    Source::Url { url: word, checksum: checksum.clone() }
                }
                None => Source::Path(word),
            });
        }
        Ok(copy)
    }
}

fn switch(flag: &str, value: &str) -> Result<bool> {
    let bad = |_| Error(format!("--{flag} is true or false, not `{value:.40}`"));
    value.to_ascii_lowercase().parse().map_err(bad)
}

fn health_timing(flags: &[(String, String)]) -> Result<HealthTiming> {
    let mut timing = HealthTiming::default();
    for (flag, value) in flags {
        let bad = || Error(format!("HEALTHCHECK cannot have --{flag:.40}={value:.40}"));
        let time = match &**flag {
            "interval" => &mut timing.interval,
            "timeout" => &mut timing.timeout,
            "start-period" => &mut timing.start_period,
            "start-interval" => &mut timing.start_interval,
            "retries" => {
                timing.retries = value.parse().map_err(|_| bad())?;
                continue;
            }
            _ => return Err(bad()),
        };
        let parsed = value.parse::<jiff::SignedDuration>().ok().map(|it| it.as_nanos());
        let nanos = parsed.or((value == "0").then_some(0)).and_then(|it| it.try_into().ok());
        *time = nanos.ok_or_else(bad)?;
    }
    Ok(timing)
}

fn variables(keyword: &str, rest: &str, words: &[String]) -> Result<Vec<(String, String)>> {
    if !words[0].contains('=') && words.len() > 1 {
        return Ok(vec![(words[0].clone(), rest[words[0].len()..].trim().to_owned())]);
    }
    let pair = |word: &String| match word.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => refuse(format!("{keyword} needs NAME=VALUE, not `{word:.60}`")),
    };
    words.iter().map(pair).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Recipe> {
        Recipe::from_dockerfile(text, StringMap::new(), None)
    }

    const SAMPLE: &str = "ARG V=1\nFROM a:$V AS one\nRUN x \\\n # why\n  y\nFROM unused\nFROM one\n\
        COPY --from=b f /\nRUN cat <<-A >f && cat << 'B'\n\tRUN no\n\tA\nb\nB\n";

    #[test]
    fn a_file_from_windows_in_lower_case_means_the_same() {
        let other = SAMPLE.replace("FROM", "from").replace("\nRUN", "\nrun").replace('\n', "\r\n");
        assert_eq!(read(&format!("\u{feff}{other}")).unwrap(), read(SAMPLE).unwrap());
    }

    #[test]
    fn stages_continuations_and_here_documents() {
        let recipe = read(SAMPLE).unwrap();
        let bases: Vec<_> = recipe.stages.iter().map(|stage| stage.base.clone()).collect();
        let named = |name: &str| Base::Named(name.into());
        assert_eq!(bases, [named("a:1"), named("unused"), named("b"), Base::Stage(0)]);
        assert_eq!(recipe.stages[recipe.target].needs().collect::<Vec<_>>(), [0, 2]);
        assert_eq!(recipe.stages[0].steps[0].text, "RUN x   y");
        let line = Line::Shell("cat <<-A >f && cat << 'B'\nRUN no\nA\nb\nB".into());
        let run = Instruction::Run { line, user: None, mounts: Vec::new() };
        assert_eq!(recipe.stages[3].steps[1].instruction, run);
    }

    #[test]
    fn a_url_is_fetched_even_if_nothing_is_unpacked() {
        let recipe = read("FROM a\nADD --unpack=false https://a.test/b.tgz /").unwrap();
        let Instruction::Copy(copy) = &recipe.stages[0].steps[0].instruction else { panic!() };
        let url = "https://a.test/b.tgz".into();
        assert_eq!(copy.sources, [Source::Url { url, checksum: None }]);
    }

    #[test]
    fn triggers_become_steps_that_may_copy_from_earlier_stages_and_images() {
        let mut recipe = read("FROM a AS one\nONBUILD RUN <<E\nx\nE\nFROM one").unwrap();
        assert_eq!(
            recipe.stages[0].steps[0].instruction,
            Instruction::OnBuild("RUN <<E\nx\nE".into())
        );
        let triggers = ["RUN --network=host <<E\nx\nE", "COPY --from=one a b", "COPY --from=c a b"];
        let steps = recipe.triggered(1, &triggers.map(String::from)).unwrap();
        assert_eq!(steps.iter().flat_map(Step::sources).collect::<Vec<_>>(), [0, 2]);
        assert_eq!((&*steps[0].text, steps[0].number), ("ONBUILD RUN <<E", 5));
        // An image that is only copied from is not built on, so its own do not run.
        assert_eq!(recipe.triggered(2, &triggers.map(String::from)).unwrap(), []);
        for bad in ["FROM b", "ONBUILD RUN x", "RUN x\nRUN y", ""] {
            assert!(
                recipe.triggered(1, &[bad.into()]).unwrap_err().0.starts_with("line 5: ONBUILD")
            );
        }
    }

    #[test]
    fn errors_name_their_line() {
        for last in [
            "ONBUILD FROM x",
            "ONBUILD",
            "ADD --unpack=yes a b",
            "FORM a",
            "RUN",
            "RUN []",
            "COPY a",
            "COPY --from=3 a b",
            "ENV A",
            "RUN <<EOF",
            "RUN --mount=type=ssh x",
            "ADD https://a.test/b.git /",
            "FROM --platform=linux/s390x a",
        ] {
            let error = read(&format!("FROM a\n\n# c\n{last}\n")).unwrap_err().0;
            assert!(error.starts_with("line 4: "), "{last}: {error}");
        }
    }
}
