//! A sandbox's metadata, and the settings in it. The SDKs can send no fields of Coppice's own.

use std::path::{Component, Path};

use coppice_protocol::api::StringMap;
use coppice_protocol::diff::Scope;
use coppice_protocol::paths::normalise;

use crate::error::{Error, Result};
use crate::record::Lifecycle;
use crate::traffic;

pub const CARRY: &str = "coppice.carry";
pub const CHECKPOINT_SECONDS: &str = "coppice.checkpointSeconds";
/// `SNAPSHOT:PATH`, or several with commas between them.
pub const DRIVES: &str = "coppice.drives";
/// Likewise `NETWORK` or `NETWORK:ALIAS`.
pub const NETWORKS: &str = "coppice.networks";
pub const OUTPUT: &str = "coppice.output";
pub const TURNS: &str = "coppice.turns";
pub const TURN_SECONDS: &str = "coppice.turnSeconds";

/// The most pairs, and the most bytes in all their names and values. The server keeps these in
/// memory for every sandbox, paused ones too, and a fork copies them for each child.
const MAX_METADATA: (usize, usize) = (256, 32 << 10);
const DAY: u32 = 86_400;
const MAX_TURN_SECONDS: u32 = 366 * DAY;
const MAX_PATHS: usize = 256;
const KERNELS: [&str; 4] = ["/proc", "/sys", "/dev", "/.coppice"];

pub fn check_size(field: &str, map: &StringMap, (most, most_bytes): (usize, usize)) -> Result<()> {
    let (pairs, bytes) = (map.len(), map.iter().map(|(a, b)| a.len() + b.len()).sum::<usize>());
    if pairs <= most && bytes <= most_bytes {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{field} has {pairs} pairs of {bytes} bytes in all, and the limit is {most} pairs and \
         {most_bytes} bytes"
    )))
}

pub fn check(metadata: &StringMap) -> Result<()> {
    check_size("metadata", metadata, MAX_METADATA)
}

/// A misspelt setting would spoil rewards unnoticed. So a key is refused if its letters are one slip
/// away from those of such a setting, or if it only begins like one.
pub(crate) fn check_spelling(metadata: &StringMap) -> Result<()> {
    let settings = [&[CARRY, DRIVES, TURNS, TURN_SECONDS][..], &traffic::LABELS].concat();
    let letters = |key: &str| key.to_lowercase().replace(|it: char| !it.is_alphabetic(), "");
    for key in metadata.keys().filter(|key| !settings.contains(&key.as_str())) {
        let (lower, own) = (key.trim().to_lowercase(), letters(&format!("{key:.64}")));
        let is_near = |setting: &str| {
            strsim::osa_distance(&own, &letters(setting)) <= 1
                || lower.starts_with(&setting[..setting.len() - 1])
        };
        let near = settings.iter().filter(|it| is_near(it));
        if let Some(meant) = near.min_by_key(|it| strsim::osa_distance(&own, &letters(it))) {
            return Err(Error::Invalid(format!(
                "the metadata `{key:.64}` is not a setting, but is nearly {meant}: correct or rename it"
            )));
        }
    }
    Ok(())
}

impl Lifecycle {
    /// With the settings that `metadata` has.
    pub fn with_labels(self, metadata: &StringMap) -> Result<Self> {
        check_spelling(metadata)?;
        if metadata.contains_key(TURN_SECONDS) && !metadata.contains_key(TURNS) {
            return Err(Error::Invalid(format!("{TURN_SECONDS} needs {TURNS}=on")));
        }
        let is_on = |key| match metadata.get(key).map(|it| it.trim().to_lowercase()).as_deref() {
            Some("on" | "true") => Ok(true),
            Some("off" | "false") | None => Ok(false),
            Some(other) => {
                Err(Error::Invalid(format!("{key} is `on` or `off`, not `{other:.64}`")))
            }
        };
        let seconds = metadata.get(TURN_SECONDS).map_or(Some(DAY), |it| it.trim().parse().ok());
        let seconds = seconds.filter(|&it| it <= MAX_TURN_SECONDS).ok_or_else(|| {
            Error::Invalid(format!("{TURN_SECONDS} is a whole number, up to {MAX_TURN_SECONDS}"))
        })?;
        Ok(Self {
            turn_seconds: is_on(TURNS)?.then_some(seconds),
            keeps_output: is_on(OUTPUT)?,
            ..self
        })
    }
}

/// What a new sandbox is to have of another's files.
#[derive(Debug, PartialEq)]
pub struct Carry {
    /// A sandbox, a snapshot or a turn.
    pub source: String,
    pub scope: Scope,
}

impl Carry {
    /// `SOURCE:PATHS`. A snapshot's name may have a colon of its own.
    pub fn parse(text: &str) -> Result<Self> {
        let is_split = |&(at, _): &(usize, _)| text[at + 1..].trim_start().starts_with(['/', '!']);
        let split = text.match_indices(':').find(is_split).map(|(at, _)| text.split_at(at));
        let (source, paths) =
            split.filter(|(source, _)| !source.trim().is_empty()).ok_or_else(|| {
                Error::Invalid(format!(
                    "{CARRY} is ID:/path[,/path...][,!/excluded], not `{text:.200}`"
                ))
            })?;
        let mut scope = scope(&paths[1..])?;
        if let Some(path) =
            scope.paths.iter().find(|it| KERNELS.iter().any(|k| Path::new(it).starts_with(k)))
        {
            return Err(Error::Invalid(format!(
                "{path:.200} is on no disk, and cannot be carried"
            )));
        }
        scope.excluded.extend(KERNELS.map(Into::into));
        Ok(Self { source: source.trim().to_owned(), scope })
    }
}

/// Paths with commas between them. One that begins with `!` is a pattern of what is left out.
pub fn scope(list: &str) -> Result<Scope> {
    let invalid = |item: &str, why: &str| Error::Invalid(format!("the path `{item:.200}` {why}"));
    let mut scope = Scope { paths: Vec::new(), ..Scope::everything() };
    for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (text, is_excluded) =
            item.strip_prefix('!').map_or((item, false), |it| (it.trim(), true));
        let path = Path::new(text);
        if !(path.is_absolute() || is_excluded && text.starts_with("**/")) {
            return Err(invalid(item, "must begin with /, or if it is excluded with !/ or !**/"));
        } else if text.contains('\0') || path.components().any(|it| it == Component::ParentDir) {
            return Err(invalid(item, "must have no `..` and no NUL"));
        } else if text.contains(" /") || text.contains(" !/") {
            return Err(invalid(item, "looks like several: put commas between them"));
        } else if !is_excluded && text.contains('*') {
            return Err(invalid(item, "has a `*`, which only an excluded path may have"));
        }
        let normal = format!("/{}", normalise(path).display());
        if is_excluded { &mut scope.excluded } else { &mut scope.paths }.push(normal);
    }
    if scope.paths.is_empty() || scope.paths.len() + scope.excluded.len() > MAX_PATHS {
        return Err(Error::Invalid(format!(
            "give up to {MAX_PATHS} paths, and at least one that is not excluded"
        )));
    }
    scope
        .exclusions()
        .map_err(|error| Error::Invalid(format!("an excluded path: {}", error.msg)))?;
    scope.paths.sort_by(|a, b| Path::new(a).cmp(Path::new(b)));
    scope.paths.dedup_by(|inner, outer| Path::new(inner).starts_with(outer));
    Ok(scope)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_carry_is_read_as_people_type_it() {
        let clean = Carry::parse("me/task:v1:/a,/a-b,!/a/tests,!**/conftest.py").unwrap();
        assert_eq!(
            (&*clean.source, &clean.scope.paths[..]),
            ("me/task:v1", &["/a".into(), "/a-b".into()][..])
        );
        let typed = " me/task:v1: /a-b/ , /a/b,//a/./, ! /a/tests/,!**/conftest.py,\n";
        assert_eq!(Carry::parse(typed).unwrap(), clean);
        let exclusions = clean.scope.exclusions().unwrap();
        let contains = |path: &str| clean.scope.contains(&exclusions, path.as_ref());
        assert!(["/a", "/a/tests2", "/a-b/c"].into_iter().all(contains));
        assert!(
            !["/", "/ab", "/a/tests/x", "/a/conftest.py", "/a/b/conftest.py"]
                .into_iter()
                .any(contains)
        );
    }

    #[test]
    fn a_carry_that_could_be_misread_is_refused() {
        for text in [
            "",
            "id",
            ":/a",
            "id:a",
            "id:/a,b",
            "id:!/a",
            "id:/a/../b",
            "id:/a/*",
            "id:/a /b",
            "id:/dev/vda",
            "id:/a,![",
            "id:/a,!/[",
        ] {
            assert!(matches!(Carry::parse(text), Err(Error::Invalid(_))), "{text}");
        }
    }
}
