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
    parse(
        &std::fs::read(path)
            .and_then(|bytes| coppice_recipe::decode(&bytes))
            .map_err(|error| error.to_string())?,
    )
}

/// As Compose and shells read them. Nothing is expanded.
fn parse(text: &str) -> Result<StringMap, String> {
    let mut variables = StringMap::new();
    for (line, number) in text.lines().map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line = line.strip_prefix("export ").unwrap_or(line);
        let (name, value) =
            line.split_once('=').map_or((line, None), |(name, value)| (name, Some(value.trim())));
        let name = name.trim();
        if name.is_empty() || name.contains(|c: char| c.is_whitespace() || "\"';,".contains(c)) {
            return Err(format!("line {number} is not KEY=VALUE"));
        }
        let value = match value {
            Some(value) => Some(
                unquote(value).ok_or(format!("line {number} lacks a closing quote"))?.to_owned(),
            ),
            None => std::env::var(name).ok(),
        };
        variables.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(variables)
}

fn unquote(value: &str) -> Option<&str> {
    let Some(quote) = value.chars().next().filter(|c| "\"'".contains(*c)) else {
        let comment = value.match_indices('#').find(|(at, _)| value[..*at].ends_with([' ', '\t']));
        return Some(comment.map_or(value, |(at, _)| value[..at].trim_end()));
    };
    let ends: Vec<_> = value.match_indices(quote).skip(1).map(|(at, _)| at).collect();
    let closes = |&&at: &&usize| {
        let rest = &value[at + 1..];
        rest.is_empty() || !value[..at].ends_with('\\') && rest.trim_start().starts_with('#')
    };
    (!ends.is_empty()).then(|| ends.iter().find(closes).map_or(value, |&at| &value[1..at]))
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
        assert!(parse("A=1\nB C=2").unwrap_err().contains("line 2"));
    }
}
