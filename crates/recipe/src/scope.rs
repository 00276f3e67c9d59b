//! Resolves the variables, paths and default user in an instruction, as the steps before it set them.

use std::cell::Cell;

use coppice_protocol::api::StringMap;
use coppice_protocol::control::DEFAULT_PATH;
use coppice_protocol::paths::normalise;

use crate::words::Expander;
use crate::{Config, Copy, Dialect, Mount, Mounted, Result, Source, mode, refuse};

/// Expands the words of one instruction.
pub(crate) struct Scope<'a> {
    config: &'a Config,
    args: &'a StringMap,
    dialect: Dialect,
    /// The bytes that expansions have made so far, which are bounded for each instruction.
    expanded: Cell<usize>,
}

impl<'a> Scope<'a> {
    pub(crate) fn new(config: &'a Config, args: &'a StringMap, dialect: Dialect) -> Self {
        Self { config, args, dialect, expanded: Cell::new(0) }
    }

    fn is_sdk(&self) -> bool {
        self.dialect == Dialect::Sdk
    }

    pub(crate) fn user(&self) -> String {
        let usual = if self.is_sdk() { "user" } else { "root" };
        self.config.user.clone().filter(|name| !name.is_empty()).unwrap_or(usual.into())
    }

    fn home(&self) -> String {
        match self.user().split(':').next() {
            Some("root" | "0") | None => "/root".into(),
            Some(name) => format!("/home/{name}"),
        }
    }

    pub(crate) fn cwd(&self) -> Option<String> {
        self.config.workdir.clone().or_else(|| (!self.is_sdk()).then(|| "/".into()))
    }

    fn expand(&self, text: &str, quotes: bool) -> Result<String> {
        let variable = |name: &str| {
            let known = self.args.get(name).or(self.config.env.get(name)).cloned();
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

    pub(crate) fn word(&self, word: &str) -> Result<String> {
        self.expand(word, !self.is_sdk())
    }

    /// Absolute, with no `.` or `..`.
    pub(crate) fn path(&self, word: &str) -> Result<String> {
        let path = self.word(word)?;
        let whole = match path.strip_prefix('~').filter(|_| self.is_sdk()) {
            _ if path.starts_with('/') => path.clone(),
            Some(rest) => format!("{}/{rest}", self.home()),
            None => format!("{}/{path}", self.cwd().unwrap_or_else(|| self.home())),
        };
        Ok(format!("/{}", normalise(whole.as_ref()).display()))
    }

    pub(crate) fn mount(&self, Mount { target, what }: &Mount) -> Result<Mount> {
        let target = if target.is_empty() { String::new() } else { self.path(target)? };
        let what = match what {
            Mounted::Files(copy) => Mounted::Files(self.copy(copy)?),
            other => other.clone(),
        };
        Ok(Mount { target, what })
    }

    pub(crate) fn copy(&self, copy: &Copy) -> Result<Copy> {
        let optional =
            |word: &Option<String>| word.as_ref().map(|word| self.word(word)).transpose();
        let source = |source: &Source| {
            Ok(match source {
                // The SDK has matched it as it is.
                Source::Path(_) if self.is_sdk() => source.clone(),
                Source::Path(word) => match self.word(word)? {
                    url if copy.is_add && url.contains("://") => {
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
        if let Some(text) = mode.as_ref().filter(|text| mode::apply(text, 0, false).is_none()) {
            return refuse(format!("the mode `{text:.60}` is neither like 755 nor like u+x"));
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
