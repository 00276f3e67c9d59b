//! Cuts a Dockerfile into instructions.
//!
//! The crate `parse-dockerfile` takes a here-document only at the start of a `RUN`, and not in
//! `RUN cat <<EOF >file`, so it is not used.

use crate::words::split;
use crate::{Error, Result};

pub(crate) struct Written {
    pub(crate) line: usize,
    /// In upper case.
    pub(crate) keyword: String,
    /// `--name=value`, without the dashes.
    pub(crate) flags: Vec<(String, String)>,
    pub(crate) rest: String,
    pub(crate) documents: Vec<Document>,
    /// If it follows `ONBUILD`: all of it as text, with its here-documents.
    pub(crate) trigger: Option<String>,
}

pub(crate) struct Document {
    pub(crate) name: String,
    pub(crate) content: String,
    /// Its name was not quoted.
    pub(crate) expands: bool,
}

/// The escape character that the file's directives set.
pub(crate) fn escape_of(text: &str) -> char {
    let directive = |line: &'_ str| {
        let (name, value) = line.trim().strip_prefix('#')?.split_once('=')?;
        Some(name.trim().eq_ignore_ascii_case("escape") && value.trim() == "`")
    };
    if text.lines().map_while(directive).any(|is| is) { '`' } else { '\\' }
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

pub(crate) fn cut(text: &str, escape: char) -> Result<Vec<Written>> {
    let is_code =
        |(line, _): &(&str, usize)| !line.trim().is_empty() && !line.trim().starts_with('#');
    let (mut lines, mut all) = (text.lines().zip(1..), Vec::new());
    // Each failed search for a here-document's end reads the rest of the file, so they are counted.
    let mut misses = 0;
    while let Some((mut part, line)) = lines.find(is_code) {
        let mut whole = String::new();
        while let Some(start) = part.trim_end().strip_suffix(escape) {
            whole += start;
            part = lines.find(is_code).map_or("", |(part, _)| part);
        }
        whole += part;
        let (first, after) = first_word(whole.trim());
        let mut trigger = first.eq_ignore_ascii_case("ONBUILD").then(|| after.to_owned());
        let (keyword, mut rest) =
            if trigger.is_some() { first_word(after) } else { (first, after) };
        let (keyword, mut flags) = (keyword.to_ascii_uppercase(), Vec::new());
        let has_files = ["RUN", "COPY", "ADD"].contains(&&*keyword);
        while (has_files || keyword == "FROM" || keyword == "HEALTHCHECK")
            && let Some((flag, after)) = rest.strip_prefix("--").map(first_word)
        {
            let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
            flags.push((name.to_owned(), value.replace(['"', '\''], "")));
            rest = after;
        }

        let mut documents = Vec::new();
        let mut words = split(rest, escape).into_iter().filter(|_| has_files);
        while let Some(word) = words.next() {
            let marker = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<");
            let Some(marker) = marker.filter(|marker| !marker.starts_with('<')) else { continue };
            let (strips, name) = marker.strip_prefix('-').map_or((false, marker), |n| (true, n));
            let is_spaced = name.is_empty();
            let quoted = if is_spaced { words.next().unwrap_or_default() } else { name.to_owned() };
            let name = quoted.replace(['"', '\''], "");
            let mut ahead = lines.clone();
            let body =
                ahead.by_ref().map(|(l, _)| if strips { l.trim_start_matches('\t') } else { l });
            let mut is_closed = false;
            let body = body.take_while(|line| {
                is_closed = *line == name;
                !is_closed
            });
            let content: String = body.flat_map(|line| [line, "\n"]).collect();
            if is_closed && !name.is_empty() {
                trigger.iter_mut().for_each(|text| text.extend(["\n", &content, &name]));
                documents.push(Document { expands: name == quoted, name, content });
                lines = ahead;
            // With a space it may be a shift, as in `$((1 << 4))`.
            } else if is_spaced && misses < 100 {
                misses += 1;
            } else {
                return Err(Error(format!("line {line}: the here-document {name} never ends")));
            }
        }
        all.push(Written { line, keyword, flags, rest: rest.to_owned(), documents, trigger });
    }
    Ok(all)
}
