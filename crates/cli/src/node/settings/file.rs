//! The TOML file that `--config` names.
//!
//! Its values become the defaults of the flags, so clap parses them and ranks them below flags and
//! variables. A new setting needs nothing here.

use std::any::TypeId;
use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource::{CommandLine, EnvVariable};
use clap::{Arg, ArgMatches, Args, Command, ValueHint};
use toml::{Spanned, Value};

use super::Settings;

/// `cli` with the defaults of the file that `given`, a first parse of the command line, names.
/// `None` if it names no file.
pub fn with_file_defaults(cli: fn() -> Command, given: &ArgMatches) -> Result<Option<Command>> {
    let Some((name, given)) = given.subcommand() else { return Ok(None) };
    let Ok(Some(path)) = given.try_get_one::<PathBuf>("config") else { return Ok(None) };
    let mut file = read(path).with_context(|| format!("cannot read {}", path.display()))?;
    // The file's lists are split already, and an item may hold a comma, as a URL does. So their
    // delimiter is turned off, which must not happen to a list that a flag or a variable gives.
    file.retain(|(id, _)| !matches!(given.value_source(id), Some(CommandLine | EnvVariable)));
    Ok(Some(cli().mut_subcommand(name, |command| {
        file.into_iter().fold(command, |command, (id, values)| {
            command.mut_arg(id, |flag| flag.value_delimiter(None).default_values(values))
        })
    })))
}

/// The ID of each setting in the file, and its values.
fn read(path: &Path) -> Result<Vec<(String, Vec<&'static OsStr>)>> {
    let text = coppice_recipe::decode(&std::fs::read(path)?)?;
    let (settings, mut seen) = (Settings::augment_args(Command::new("")), HashSet::new());
    let mut setting = |key: &str, value| {
        let id = key.replace('-', "_");
        let flag = settings.get_arguments().find(|flag| *flag.get_id() == id && id != "config");
        let flag = flag.with_context(|| format!("`{key}` is no setting; --help lists them"))?;
        ensure!(seen.insert(id.clone()), "`{key}` is set twice");
        let values = texts(flag, value)?.into_iter().map(|text| checked(flag, text, path));
        Ok((id, values.collect::<Result<_>>()?))
    };
    let entries = toml::from_str::<BTreeMap<Spanned<String>, Value>>(&text)?.into_iter();
    let line = |key: &Spanned<_>| format!("line {}", text[..key.span().start].split('\n').count());
    entries.map(|(key, value)| setting(key.get_ref(), value).with_context(|| line(&key))).collect()
}

/// The words that would follow `flag` on a command line.
fn texts(flag: &Arg, value: Value) -> Result<Vec<String>> {
    let is_list = flag.get_value_delimiter().is_some();
    // These parsers accept anything, so `domain = false` would name the domain "false".
    let is_free_text = [TypeId::of::<String>(), TypeId::of::<PathBuf>()]
        .iter()
        .any(|text| flag.get_value_parser().type_id() == *text);
    let items = match value {
        Value::Array(_) if is_list => value.try_into::<Vec<String>>()?,
        Value::String(text) if is_list => text.split_terminator(',').map(Into::into).collect(),
        Value::String(text) if is_free_text => return Ok(vec![text]),
        Value::String(text) => vec![text],
        Value::Integer(number) if !is_free_text => vec![number.to_string()],
        Value::Boolean(switch) if !is_free_text => vec![switch.to_string()],
        other => bail!("`{}` takes no {}", flag.get_id(), other.type_str()),
    };
    Ok(items.iter().map(|item| item.trim().to_owned()).collect())
}

/// Tries `text` on the flag's parser now, while its line is known. A relative path is then made to
/// start at the folder of `file`.
fn checked(flag: &Arg, text: String, file: &Path) -> Result<&'static OsStr> {
    let parser = Command::new("").no_binary_name(true).disable_help_flag(true);
    let word = format!("--{}={text}", flag.get_long().unwrap_or_default());
    if let Err(error) = parser.arg(flag.clone().value_delimiter(None)).try_get_matches_from([word])
    {
        bail!("{}", error.to_string().trim_start_matches("error: ").trim_end());
    }
    let is_path = flag.get_value_hint() == ValueHint::AnyPath && !text.contains("://");
    let folder = file.parent().filter(|_| is_path).unwrap_or(Path::new(""));
    // clap borrows its defaults for the life of the process.
    Ok(folder.join(text).into_os_string().leak())
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;
    use coppice_store::Location;

    use super::super::CatalogPlace;
    use super::*;

    /// The settings of `serve` with a file that holds `text`, and that file's folder.
    fn parse(text: &str, flags: &[&str]) -> Result<(Settings, PathBuf)> {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("node.toml");
        std::fs::write(&file, text)?;
        let words = [&["coppice", "serve", "--config", file.to_str().unwrap()], flags].concat();
        let cli =
            || Command::new("coppice").subcommand(Settings::augment_args(Command::new("serve")));
        let given = cli().try_get_matches_from(&words)?;
        let merged = with_file_defaults(cli, &given)?.unwrap().try_get_matches_from(&words)?;
        Ok((Settings::from_arg_matches(merged.subcommand().unwrap().1)?, folder.path().into()))
    }

    #[test]
    fn reads_a_file_as_windows_saves_it() {
        let text = "\u{feff}data-dir = '/srv'\r\ncpus = 4\r\ndns = ['10.0.0.1', '10.0.0.2:54']\r\n";
        let (settings, _) = parse(text, &[]).unwrap();
        assert_eq!((&*settings.data_dir, settings.cpus), (Path::new("/srv"), Some(4)));
        assert_eq!(settings.dns.iter().map(|it| it.port()).collect::<Vec<_>>(), [53, 54]);
    }

    #[test]
    fn a_flag_outranks_the_file_which_outranks_the_default() {
        let text =
            "cache_time = 5\nrecord_time = '1m'\nreclaim = false\nimage_key = ''\nwebhook = 'a'";
        let (it, _) = parse(text, &["--cache-time", "7d", "--webhook", "b,c"]).unwrap();
        assert_eq!([it.cache_time, it.record_time, it.queue_time], [604_800, 60, 50]);
        assert_eq!((it.reclaim.0, &*it.image_key, it.memory), (false, "", None));
        assert_eq!(it.webhook, ["b", "c"]);
    }

    #[test]
    fn only_text_is_split_at_its_commas() {
        let list = |written| parse(&format!("webhook = {written}"), &[]).unwrap().0.webhook;
        assert_eq!(list("'a, b'"), ["a", "b"]);
        assert_eq!(list("['a,b', 'c']"), ["a,b", "c"]);
        assert_eq!([list("[]"), list("''")], [[""; 0]; 2]);
    }

    #[test]
    fn a_relative_path_starts_at_the_files_folder() {
        let text = "data_dir = 'd'\nregistry_ca = ['a', '/b']\nstore = 's'\ncgroup = 'g'\n\
            catalog = 'postgres://host/db'";
        let (it, folder) = parse(text, &["--tls-key", "k"]).unwrap();
        assert_eq!(it.data_dir, folder.join("d"));
        assert_eq!(it.registry_ca, [folder.join("a"), "/b".into()]);
        assert!(matches!(it.store, Some(Location::Folder(dir)) if dir == folder.join("s")));
        assert!(matches!(it.front.catalog, Some(CatalogPlace::Postgres(_))));
        assert_eq!((it.cgroup.0, it.front.tls_key), ("g".into(), Some("k".into())));
    }

    #[test]
    fn a_mistake_is_named_with_its_line_even_if_a_flag_outranks_it() {
        for (line, cause) in [
            ("subnet = '10.0.0.1/16'", "private IPv4 network"),
            ("engine = 'steam'", "auto, firecracker, qemu"),
            ("lsiten = 1", "`lsiten` is no setting"),
            ("config = 'other.toml'", "`config` is no setting"),
            ("node_name = 'b'", "set twice"),
            ("domain = false", "takes no boolean"),
            ("store = ['a', 'b']", "takes no array"),
            ("store = ''", "expected a folder"),
            ("dns = [1]", "expected a string"),
            ("pool = -1", "-1"),
            ("pool = ", "pool = "),
        ] {
            let failed = parse(&format!("node-name = 'a'\n{line}\n"), &["--engine", "qemu"]);
            let error = format!("{:#}", failed.err().unwrap());
            assert!(error.contains("line 2") && error.contains(cause), "{error}");
        }
    }
}
