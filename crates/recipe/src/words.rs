//! The shell-like words of a Dockerfile: quotes, escapes and variables.

use std::iter::Peekable;
use std::str::Chars;

use regex_automata::meta::Regex;

use crate::{Error, Result, refuse};

const MAX_NESTING: u8 = 16;
/// Linux passes a program no longer argument or variable.
const MAX_WORD: usize = 127 << 10;
/// Every cut of a value is tried.
const MAX_TRIMMED: usize = 4096;

/// Cuts at white space outside quotes, and leaves the words as they are written.
pub(crate) fn split(text: &str, escape: char) -> Vec<String> {
    let (mut words, mut quote, mut chars) = (vec![String::new()], None, text.chars());
    while let (Some(c), Some(word)) = (chars.next(), words.last_mut()) {
        if c.is_whitespace() && quote.is_none() {
            words.push(String::new());
            continue;
        }
        word.push(c);
        match (c, quote) {
            (_, None | Some('"')) if c == escape => word.extend(chars.next()),
            ('"' | '\'', None) => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => {}
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

pub(crate) struct Expander<'a> {
    pub(crate) variable: &'a dyn Fn(&str) -> Option<String>,
    pub(crate) escape: char,
    /// Whether quotes are syntax. In a here-document they are text.
    pub(crate) quotes: bool,
}

type Input<'a> = Peekable<Chars<'a>>;

impl Expander<'_> {
    pub(crate) fn expand(&self, word: &str) -> Result<String> {
        self.until(&mut word.chars().peekable(), None, 0)
    }

    fn until(&self, input: &mut Input, end: Option<char>, depth: u8) -> Result<String> {
        let (mut out, is_quoted) = (String::new(), end == Some('"') || !self.quotes);
        while let Some(c) = input.next() {
            match c {
                _ if Some(c) == end => return Ok(out),
                // In a pattern, the escape stays for `replace` to read.
                _ if c == self.escape && end == Some('/') => {
                    out.extend(['\\', input.next().unwrap_or(c)])
                }
                _ if c == self.escape => {
                    let is_special =
                        |&next: &char| next == '$' || self.quotes && (next == '"' || next == c);
                    out.push(input.next_if(|next| !is_quoted || is_special(next)).unwrap_or(c));
                }
                '$' => out += &self.substitute(input, depth)?,
                '"' if !is_quoted => out += &self.until(input, Some('"'), depth)?,
                '\'' if !is_quoted => {
                    out.extend(std::iter::from_fn(|| input.next_if(|&c| c != '\'')));
                    input.next().ok_or_else(|| Error("a closing ' is missing".into()))?;
                }
                _ => out.push(c),
            }
            if out.len() > MAX_WORD && self.quotes || out.len() > 16 << 20 {
                return refuse("a value is too long");
            }
        }
        end.map_or(Ok(out), |end| refuse(format!("a closing {end} is missing")))
    }

    fn substitute(&self, input: &mut Input, depth: u8) -> Result<String> {
        let is_braced = input.next_if_eq(&'{').is_some();
        if !is_braced && !input.peek().is_some_and(|&c| c.is_ascii_alphabetic() || c == '_') {
            return Ok("$".into());
        }
        let in_name = |&c: &char| c.is_ascii_alphanumeric() || c == '_';
        let name: String = std::iter::from_fn(|| input.next_if(in_name)).collect();
        let value = (self.variable)(&name);
        if !is_braced || input.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default());
        }
        if depth == MAX_NESTING {
            return refuse("variables are nested too deeply");
        }
        let has_colon = input.next_if_eq(&':').is_some();
        let operator = input.next().unwrap_or('}');
        let is_doubled = "#%/".contains(operator) && input.next_if_eq(&operator).is_some();
        let pattern = (operator == '/').then(|| self.until(input, Some('/'), depth + 1));
        let pattern = pattern.transpose()?.unwrap_or_default();
        let word = self.until(input, Some('}'), depth + 1)?;
        let value = value.filter(|value| !has_colon || !value.is_empty());
        match operator {
            '-' => Ok(value.unwrap_or(word)),
            '+' => Ok(value.map(|_| word).unwrap_or_default()),
            '?' => value.ok_or_else(|| Error(format!("{name} is not set: {word}"))),
            '#' | '%' => trim(&value.unwrap_or_default(), &word, operator == '#', is_doubled),
            '/' => replace(&value.unwrap_or_default(), &pattern, &word, is_doubled),
            _ => refuse(format!("`{operator}` is not supported in ${{{name}...}}")),
        }
    }
}

/// Removes the shortest or longest start or end that matches a pattern.
fn trim(value: &str, pattern: &str, at_start: bool, longest: bool) -> Result<String> {
    if value.len() > MAX_TRIMMED {
        return refuse(format!("`#` and `%` take a value of at most {MAX_TRIMMED} bytes"));
    }
    let glob = globset::Glob::new(pattern).and_then(|glob| globset::GlobSet::new([glob]));
    let glob = glob.map_err(|error| Error(error.to_string()))?;
    let cuts = (0..=value.len()).filter_map(|at| value.split_at_checked(at));
    let cuts = cuts.map(|(start, end)| if at_start { (start, end) } else { (end, start) });
    let rests = cuts.filter(|(cut, _)| glob.is_match(cut)).map(|(_, rest)| rest);
    let rest = if longest { rests.min_by_key(|r| r.len()) } else { rests.max_by_key(|r| r.len()) };
    Ok(rest.unwrap_or(value).to_owned())
}

/// Replaces the first match of a pattern, or all. Only `*` and `?` are special in it.
fn replace(value: &str, pattern: &str, with: &str, all: bool) -> Result<String> {
    if [value, pattern, with].iter().any(|text| text.len() > MAX_TRIMMED) {
        return refuse(format!("`/` takes words of at most {MAX_TRIMMED} bytes"));
    }
    let (mut regex, mut chars) = (String::new(), pattern.chars());
    let literal = |c: char| format!(r"\x{{{:x}}}", u32::from(c));
    while let Some(c) = chars.next() {
        regex += &match c {
            '*' => ".*".into(),
            '?' => ".".into(),
            '\\' => literal(chars.next().unwrap_or(c)),
            _ => literal(c),
        };
    }
    let regex = Regex::new(&regex).map_err(|error| Error(error.to_string()))?;
    let between = regex.splitn(value, if all { usize::MAX } else { 2 });
    Ok(between.map(|span| &value[span]).collect::<Vec<_>>().join(with))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expand(word: &str, quotes: bool) -> Result<String> {
        let variable = |name: &str| match name {
            "V" => Some("3.12.1".to_owned()),
            "E" => Some(String::new()),
            _ => None,
        };
        Expander { variable: &variable, escape: '\\', quotes }.expand(word)
    }

    #[test]
    fn words_expand_as_in_a_shell() {
        for (word, expected) in [
            (r#"a"$V b"'$V'\$V\ c"#, "a3.12.1 b$V$V c"),
            ("${E:-x}${E-y}${U-${V}}${V:+z}${U+w}", "x3.12.1z"),
            ("${V%.*} ${V%%.*} ${V#*.} ${V##*.}", "3.12 3 12.1 1"),
            ("${V/./-} ${V//./} ${V/1*/x} ${V//?./$V}", "3-12.1 3121 3.x 3.12.113.12.11"),
            (r"${V/\*/x} ${V/[3]/x} ${V/./\/} ${U/a/b}", "3.12.1 3.12.1 3/12.1 "),
            (r#""a\nb\"" $ $(x) $1"#, r#"a\nb" $ $(x) $1"#),
        ] {
            assert_eq!(expand(word, true).unwrap(), expected);
        }
        assert_eq!(expand(r#"it's "$V" \$V \n"#, false).unwrap(), r#"it's "3.12.1" $V \n"#);
    }

    #[test]
    fn mistakes_are_errors() {
        for word in ["\"a", "'a", "${V", "${U:?needed}", "${V/a}", &"${U-".repeat(100_000)] {
            expand(word, true).unwrap_err();
        }
    }

    #[test]
    fn a_trim_that_is_too_much_work_is_an_error() {
        trim("a", &("{a,b".repeat(90) + &"}".repeat(90)), true, false).unwrap_err();
        trim(&"a".repeat(MAX_TRIMMED + 1), "a", false, false).unwrap_err();
    }

    #[test]
    fn quotes_hold_a_word_together() {
        assert_eq!(split(r#" a="b c"  d\ e 'f"' "#, '\\'), [r#"a="b c""#, r"d\ e", r#"'f"'"#]);
    }
}
