//! Packs a build context, without what `.dockerignore` names.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use globset::GlobMatcher;

use crate::archive::glob;

/// Patterns, each with whether it ignores or brings back. The last that matches decides.
struct Ignore(Vec<(GlobMatcher, bool)>);

impl Ignore {
    fn parse(text: &str) -> io::Result<Self> {
        let lines = text.lines().map(str::trim).zip(1..);
        let rules = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        let rule = |(line, number): (&str, u32)| {
            let (pattern, ignores) =
                line.strip_prefix('!').map_or((line, true), |p| (p.trim(), false));
            let bad = |error| io::Error::other(format!(".dockerignore, line {number}: {error}"));
            // Docker takes a leading `**` for any text, slashes too.
            let suffix = pattern.strip_prefix("**").filter(|rest| !rest.starts_with(['/', '*']));
            let pattern = suffix.map_or(pattern.to_owned(), |suffix| format!("**/*{suffix}"));
            // Braces are text to Docker.
            Ok((glob(&pattern.replace('{', r"\{").replace('}', r"\}")).map_err(bad)?, ignores))
        };
        rules.map(rule).collect::<io::Result<_>>().map(Self)
    }

    fn hides(&self, path: &Path) -> bool {
        let paths = path.ancestors().filter(|path| *path != Path::new(""));
        let mut rules = self.0.iter().rev();
        rules
            .find(|(glob, _)| paths.clone().any(|path| glob.is_match(path)))
            .is_some_and(|rule| rule.1)
    }

    fn may_show_below(&self, folder: &Path) -> bool {
        let shows = |(glob, ignores): &(GlobMatcher, bool)| {
            let pattern = glob.glob().glob();
            !ignores
                && (pattern.contains(['*', '?', '[']) || Path::new(pattern).starts_with(folder))
        };
        self.0.iter().any(shows)
    }
}

/// Writes `folder` as a tar, in a fixed order.
pub fn pack_context(folder: &Path, dockerignore: &str, to: impl Write) -> io::Result<()> {
    let mut tar = tar::Builder::new(to);
    tar.follow_symlinks(false);
    tar.sparse(false);
    walk(&mut tar, folder, Path::new(""), &Ignore::parse(dockerignore)?)?;
    tar.into_inner()?.flush()
}

fn walk(
    tar: &mut tar::Builder<impl Write>,
    root: &Path,
    below: &Path,
    ignore: &Ignore,
) -> io::Result<()> {
    let named =
        |path: &Path, error| io::Error::other(format!("{}: {error}", root.join(path).display()));
    let entries = fs::read_dir(root.join(below)).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.map_err(|error| named(below, error))?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let (name, kind) = (below.join(entry.file_name()), entry.file_type()?);
        let is_shown = !ignore.hides(&name);
        if is_shown && (kind.is_file() || kind.is_dir() || kind.is_symlink()) {
            tar.append_path_with_name(entry.path(), &name).map_err(|error| named(&name, error))?;
        }
        if kind.is_dir() && (is_shown || ignore.may_show_below(&name)) {
            walk(tar, root, &name, ignore)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::io::Seek;

    use super::*;
    use crate::{Archive, Copy, Pick, Placement};

    /// The names that a `COPY` of `pattern` into a folder gives.
    fn copied(dockerignore: &str, pattern: &str) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("src/deep")).unwrap();
        for name in ["a.md", "keep.md", "src/b.py", "src/c.pyc", "src/deep/d.pyc"] {
            fs::write(folder.path().join(name), name).unwrap();
        }
        std::os::unix::fs::symlink("src/deep", folder.path().join("link")).unwrap();
        let (context, mut result) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        pack_context(folder.path(), dockerignore, &context).unwrap();
        let picks = Archive::open(context, folder.path()).unwrap().select(pattern).unwrap();
        Pick::write(&picks, &Copy::default(), &Placement::default(), &result, io::sink()).unwrap();
        result.rewind().unwrap();
        let name =
            |entry: io::Result<tar::Entry<_>>| entry.unwrap().path().unwrap().display().to_string();
        let names: BTreeSet<_> = tar::Archive::new(result).entries().unwrap().map(name).collect();
        names.into_iter().collect()
    }

    #[test]
    fn the_last_matching_rule_decides() {
        let kept = ["keep.md", "src", "src/b.py", "src/deep"];
        assert_eq!(copied("# c\n*.md\n!keep.md\n**/*.pyc\n/link\n", "."), kept);
        assert_eq!(copied("**.pyc", "src"), ["b.py", "deep"]);
        assert_eq!(copied("*\n!src/b.py", "."), ["src/b.py"]);
    }

    #[test]
    fn a_folder_gives_its_content_and_a_file_itself() {
        assert_eq!(copied("", "src/*"), ["b.py", "c.pyc", "d.pyc"]);
        assert_eq!(copied("", "./src/b.py"), ["b.py"]);
        assert_eq!(copied("", "link"), ["d.pyc"]);
        assert_eq!(copied("", "link/d.pyc"), ["d.pyc"]);
        assert_eq!(copied("", "../../etc/passwd"), [""; 0]);
    }
}
