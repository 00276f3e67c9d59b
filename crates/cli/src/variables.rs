//! `--env` and `--env-file`.

use coppice_protocol::api::StringMap;

use crate::values;

#[derive(clap::Args)]
pub struct Variables {
    /// A variable to set
    #[arg(short, long, value_name = "KEY[=VALUE]", value_parser = values::variable)]
    env: Vec<(String, String)>,
    /// A file of KEY=VALUE lines. --env wins over it
    #[arg(long, value_name = "FILE", value_parser = read)]
    env_file: Vec<StringMap>,
}

impl Variables {
    pub fn all(&self) -> StringMap {
        self.env_file.iter().flat_map(StringMap::clone).chain(self.env.iter().cloned()).collect()
    }
}

fn read(path: &str) -> Result<StringMap, String> {
    let text = std::fs::read(path).and_then(|bytes| coppice_recipe::decode(&bytes));
    parse(&text.map_err(|error| error.to_string())?)
}

/// Nothing is expanded. A name without `=` passes on our own variable, as `-e` does.
fn parse(text: &str) -> Result<StringMap, String> {
    let mut variables = StringMap::new();
    let mut rest = text;
    while let Some(line) = rest.split_inclusive('\n').next() {
        let start = text.len() - rest.len();
        let fault = |why| format!("line {} {why}", text[..start].matches('\n').count() + 1);
        let (name, _) = line.split_once('=').unwrap_or((line, ""));
        let value = line.contains('=').then(|| &text[start + name.len() + 1..]);
        rest = &rest[line.len()..];
        if is_blank_or_comment(line) {
            continue;
        }
        let name = match name.split_whitespace().collect::<Vec<_>>()[..] {
            [name] | ["export", name] if !name.contains(['"', '\'', ';', ',']) => name,
            _ => return Err(fault("is not KEY=VALUE")),
        };
        let value = match value.map(first_value).transpose().map_err(fault)? {
            Some((value, after)) => {
                rest = after;
                Some(value)
            }
            None => std::env::var(name).ok(),
        };
        variables.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(variables)
}

/// The value with which `text` begins, and the lines after it.
///
/// The library gets one value at a time. Given the file, it would refuse names such as `a-b`, and
/// would join whatever follows a closing quote to the value, which hides a forgotten quote.
fn first_value(text: &str) -> Result<(String, &str), &'static str> {
    let unquote = |value: &str| {
        // It trims the end of a value's first line, so NUL, which no file has, stands for a break.
        let pairs = dotenvpp_parser::parse(&format!("KEY={}", value.replace('\n', "\0")));
        Some(pairs.ok()?.pop()?.value.replace('\0', "\n"))
    };
    let (line, after) = text.split_once('\n').unwrap_or((text, ""));
    let Some(quote) = line.chars().find(|c| !" \t".contains(*c)).filter(|c| "\"'".contains(*c))
    else {
        // Outside quotes a backslash is itself, as in a password or a Windows path.
        return Ok((unquote(&line.replace('\\', r"\\")).ok_or("is not KEY=VALUE")?, after));
    };
    let mut ends = text.match_indices(quote).skip(1).map(|(at, _)| text.split_at(at + 1));
    let (value, rest) = ends
        .find_map(|(value, rest)| Some((unquote(value)?, rest)))
        .ok_or("lacks a closing quote")?;
    match rest.split_once('\n').unwrap_or((rest, "")) {
        (tail, after) if is_blank_or_comment(tail) => Ok((value, after)),
        _ => Err(
            r#"lacks a closing quote, or has text after it: within double quotes, write \" for one"#,
        ),
    }
}

fn is_blank_or_comment(text: &str) -> bool {
    text.trim_start().chars().next().is_none_or(|first| first == '#')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_windows_or_from_a_shell_is_read() {
        let text = coppice_recipe::decode(
            "\u{feff}A=1 # b\r\n\r\n# c\r\nexport B = 'x y' # don't\r\nC=a=b#c\r\n".as_bytes(),
        );
        assert_eq!(
            parse(&text.unwrap()).unwrap().into_values().collect::<Vec<_>>(),
            ["1", "x y", "a=b#c"]
        );
    }

    #[test]
    fn values_are_unquoted_and_never_expanded() {
        for (written, meant) in [
            (r#""say \"hi\"" # "why""#, r#"say "hi""#),
            (" # none yet", ""),
            ("\"one  \n\n# two=\nthree\"", "one  \n\n# two=\nthree"),
            ("'one\n\"two\"'", "one\n\"two\""),
            (r#""a\nb\\n\$c\d""#, "a\nb\\n$c\\d"),
            (r"'C:\new\'", r"C:\new\"),
            (r"\\host\new\ # share", r"\\host\new\"),
            ("pa$$w0rd$PATH${HOME}$(id)", "pa$$w0rd$PATH${HOME}$(id)"),
            ("\"$PATH ${BEFORE}\"", "$PATH ${BEFORE}"),
            ("`id`", "`id`"),
            ("#fff", "#fff"),
            (r#" it's {"a": 1} "#, r#"it's {"a": 1}"#),
            ("\"\"", ""),
            ("", ""),
        ] {
            let file = format!("BEFORE=1\n# x=\"\né-b.c={written}\nexport\tAFTER=2");
            let expected = [("BEFORE", "1"), ("é-b.c", meant), ("AFTER", "2")];
            let expected = expected.map(|(name, value)| (name.into(), value.into()));
            assert_eq!(parse(&file), Ok(expected.into()), "{written}");
        }
    }

    #[test]
    fn a_bare_name_passes_on_our_own_variable() {
        let path = std::env::var("PATH").unwrap();
        assert_eq!(parse("COPPICE_UNSET\nPATH\n"), Ok([("PATH".into(), path)].into()));
    }

    #[test]
    fn a_bad_line_is_named_and_not_shown() {
        for bad in
            ["B C=secret", "=secret", "B='secret", "B=\"secret\nC=\"c\"", "B=\"{\"secret\"}\""]
        {
            let error = parse(&format!("A='1\n2'\n{bad}\n")).unwrap_err();
            assert!(error.starts_with("line 3 ") && !error.contains("secret"), "{error}");
        }
    }
}
