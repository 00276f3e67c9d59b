//! Reads the steps that E2B's SDKs send.

use coppice_protocol::api::StringMap;
use coppice_protocol::builds::{BuildStep, StartBuild};

use crate::{
    Base, Copy, Dialect, Error, Instruction, Line, MAX_STEPS, Recipe, Result, Source, Stage, Step,
    refuse,
};

const DEFAULT_IMAGE: &str = "e2bdev/base";

impl Recipe {
    pub fn from_sdk(request: &StartBuild) -> Result<Self> {
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        let base = match (given(&request.from_image), given(&request.from_template)) {
            (Some(_), Some(_)) => return refuse("give fromImage or fromTemplate, not both"),
            (None, Some(template)) => Base::Template(template),
            (image, None) => Base::Image(image.unwrap_or_else(|| DEFAULT_IMAGE.into())),
        };
        let listed = request.steps.as_deref().unwrap_or_default();
        if listed.len() > MAX_STEPS {
            return refuse(format!("a build may have {MAX_STEPS} steps, not {}", listed.len()));
        }
        let mut steps = Vec::new();
        for (step, number) in listed.iter().zip(1..) {
            let instruction =
                read(step).map_err(|Error(why)| Error(format!("step {number}: {why}")))?;
            // The values of variables are often secrets, so the log has only their names.
            let stride = if matches!(instruction, Instruction::Env(_)) { 2 } else { 1 };
            let shown: Vec<_> = step.args.iter().step_by(stride).map(String::as_str).collect();
            let text = format!("{} {:.200}", step.kind, shown.join(" ").trim_end());
            steps.push(Step { text, number, force: step.force == Some(true), instruction });
        }
        let start = given(&request.start_cmd).map(|text| Instruction::Cmd(Line::Shell(text)));
        let ready = given(&request.ready_cmd)
            .map(|text| Instruction::Ready(Some(Line::Shell(text)), Default::default()));
        let last = |instruction| Step { text: String::new(), number: 0, force: false, instruction };
        steps.extend(start.into_iter().chain(ready).map(last));
        let (args, globals) = (StringMap::new(), StringMap::new());
        let stages = vec![Stage { name: None, line: 0, base, steps }];
        Ok(Self { stages, target: 0, starts_nothing: false, dialect: Dialect::Sdk, args, globals })
    }
}

fn read(BuildStep { kind, args, files_hash, .. }: &BuildStep) -> Result<Instruction> {
    let optional = |index: usize| args.get(index).filter(|arg| !arg.is_empty()).cloned();
    Ok(match (&*kind.to_ascii_uppercase(), &args[..]) {
        ("RUN", [command] | [command, _]) => Instruction::Run {
            line: Line::Shell(command.clone()),
            user: optional(1),
            mounts: Vec::new(),
        },
        ("COPY", [source, to, rest @ ..]) if rest.len() <= 2 && files_hash.is_some() => {
            Instruction::Copy(Copy {
                upload: files_hash.clone(),
                sources: vec![Source::Path(source.clone())],
                to: to.clone(),
                owner: optional(2),
                mode: optional(3),
                ..Copy::default()
            })
        }
        ("ENV", pairs) if pairs.len() % 2 == 0 => Instruction::Env(
            pairs.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect(),
        ),
        ("WORKDIR", [path]) => Instruction::Workdir(path.clone()),
        ("USER", [name]) => Instruction::User(name.clone()),
        ("RUN" | "COPY" | "ENV" | "WORKDIR" | "USER", _) => {
            return refuse(format!("{kind} has the wrong number of args, or no filesHash"));
        }
        _ => return refuse(format!("`{kind:.40}` is not RUN, COPY, ENV, WORKDIR or USER")),
    })
}
