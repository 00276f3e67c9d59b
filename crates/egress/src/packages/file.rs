//! Tells from a path that it is a package's file, and where an index of it could be.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

const PYTHON: [&str; 8] =
    [".whl", ".egg", ".tar.gz", ".tgz", ".zip", ".tar.bz2", ".tar.xz", ".tar"];
const DEBIAN: [&str; 3] = [".deb", ".udeb", ".ddeb"];
/// How many of a path's first segments a repository's own prefix may have.
const DEEPEST: usize = 4;
const IN_SEGMENT: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%').add(b'<').add(b'>').add(b'/');

#[derive(Debug, PartialEq)]
pub struct PackageFile {
    /// The same for each of its URLs on one server.
    pub id: String,
    /// Paths on its server, the likeliest first.
    pub indexes: Vec<String>,
    /// Its URL may come to mean another file.
    pub changes: bool,
}

enum Kind<'a> {
    Go,
    /// With the number of segments in its package's name.
    Npm(usize),
    Crate(&'a str, &'a str),
    Conda,
    Debian,
    /// A wheel, or any archive with a name and a version.
    Archive(&'a str),
}

fn without<'a>(name: &'a str, suffixes: &[&str]) -> Option<&'a str> {
    let lower = name.to_ascii_lowercase();
    suffixes.iter().find(|it| lower.ends_with(**it)).map(|it| &name[..name.len() - it.len()])
}

/// Each way to read `stem` as a name, a hyphen and a version.
fn splits(stem: &str) -> impl Iterator<Item = (&str, &str)> {
    let all = stem.match_indices('-').map(|(at, _)| (&stem[..at], &stem[at + 1..]));
    all.filter(|(name, version)| {
        !name.is_empty() && version.starts_with(|it: char| it.is_ascii_digit())
    })
}

fn is_semver(text: &str) -> bool {
    text.parse::<semver::Version>().is_ok()
}

/// What the last of `segments` is, if it is a package's file.
fn kind<'a>(segments: &[&'a str]) -> Option<Kind<'a>> {
    let (&last, before) = segments.split_last()?;
    let last = last.trim_end_matches([' ', '.']);
    let is_platform = |it: &&str| {
        *it == "noarch" || ["linux-", "osx-", "win-"].iter().any(|os| it.starts_with(os))
    };
    Some(match before {
        [_, .., "@v"] if without(last, &[".info", ".mod", ".zip"]).is_some() => Kind::Go,
        [.., scope, _, "-"] | [.., scope, _, "-", _]
            if scope.starts_with('@') && without(last, &[".tgz"]).is_some() =>
        {
            Kind::Npm(2)
        }
        [.., _, "-"] if without(last, &[".tgz"]).is_some() => Kind::Npm(1),
        [.., name, version] if last == "download" && is_semver(version) => {
            Kind::Crate(name, version)
        }
        _ if let Some(stem) = without(last, &[".crate"]) => {
            let (name, version) =
                splits(stem).find(|(_, version)| is_semver(version)).unwrap_or((stem, ""));
            Kind::Crate(name, version)
        }
        _ if without(last, &[".conda"]).is_some() => Kind::Conda,
        [.., folder]
            if is_platform(folder)
                && without(last, &[".tar.bz2"]).is_some_and(|it| it.matches('-').count() > 1) =>
        {
            Kind::Conda
        }
        _ if without(last, &DEBIAN).is_some() => Kind::Debian,
        // The files of a source package.
        _ if before.contains(&"pool")
            && last.contains('_')
            && [".tar.", ".diff.", ".dsc"].iter().any(|it| last.contains(it)) =>
        {
            Kind::Debian
        }
        _ => {
            let name = without(last, &[".metadata"]).unwrap_or(last);
            splits(without(name, &PYTHON)?).next()?;
            Kind::Archive(name)
        }
    })
}

pub(super) fn join(segments: &[&str]) -> String {
    segments.iter().map(|it| format!("/{}", utf8_percent_encode(it, IN_SEGMENT))).collect()
}

/// The segments up to the first that is a package's file. Some servers ignore what follows that.
fn find(path: &str) -> Option<(Vec<&str>, Kind<'_>)> {
    let mut segments: Vec<_> = path.split('/').filter(|it| !it.is_empty()).collect();
    let (len, kind) = (1..=segments.len()).find_map(|len| Some((len, kind(&segments[..len])?)))?;
    segments.truncate(len);
    Some((segments, kind))
}

/// Where the name of an npm package ends.
fn npm_end(segments: &[&str]) -> usize {
    segments.iter().rposition(|it| *it == "-").unwrap_or(0)
}

fn id(segments: &[&str], kind: &Kind<'_>) -> String {
    let (whole, last) = (segments.join("/"), segments.last().copied().unwrap_or_default());
    match *kind {
        Kind::Go => whole.rsplit_once('.').map_or(whole.clone(), |(stem, _)| stem.into()),
        Kind::Npm(len) => format!(
            "{}/-/{last}",
            segments[npm_end(segments).saturating_sub(len)..npm_end(segments)].join("/")
        ),
        Kind::Crate(name, version) => format!("{}-{version}.crate", name.to_lowercase()),
        Kind::Conda | Kind::Debian => whole,
        Kind::Archive(name) => name.into(),
    }
}

impl PackageFile {
    /// `path` is decoded.
    pub fn id_of(path: &str) -> Option<String> {
        find(path).map(|(segments, kind)| id(&segments, &kind))
    }

    pub fn parse(path: &str) -> Option<Self> {
        let (segments, kind) = find(path)?;
        let (last, folder) = segments.split_last()?;
        let prefixes = || (0..=folder.len().min(DEEPEST)).map(|len| join(&folder[..len]));
        let indexes = match kind {
            Kind::Go => vec![format!("{}{}.info", join(folder), join(&[last.rsplit_once('.')?.0]))],
            Kind::Npm(len) => {
                let (prefix, name) =
                    segments[..npm_end(&segments)].split_at(npm_end(&segments).checked_sub(len)?);
                vec![join(prefix) + &join(&[&name.join("/")])]
            }
            Kind::Crate(name, _) => {
                let place = super::crates::place(name)?;
                prefixes()
                    .flat_map(|it| [format!("{it}/{place}"), format!("{it}/index/{place}")])
                    .collect()
            }
            Kind::Conda => {
                [".zst", ""].map(|end| format!("{}/repodata.json{end}", join(folder))).into()
            }
            Kind::Debian => Vec::new(),
            Kind::Archive(name) => {
                // A wheel's name has no hyphen of its own, and an older archive's may have any.
                let names: Vec<_> = splits(without(name, &PYTHON)?).map(|(name, _)| name).collect();
                let names = &names
                    [..names.len().min(if without(name, &PYTHON[..2]).is_some() { 1 } else { 2 })];
                let simple =
                    if folder.iter().any(|it| it.starts_with('+')) { "+simple" } else { "simple" };
                let pages = |it| {
                    names.iter().map(move |name| {
                        format!("{it}/{simple}{}/", join(&[&super::pypi::normalise(name)]))
                    })
                };
                let npm = names.iter().filter(|_| name.ends_with(".tgz")).map(|name| join(&[name]));
                prefixes().flat_map(pages).chain(npm).collect()
            }
        };
        let changes = matches!(kind, Kind::Go) && without(last, &[".info"]).is_some();
        Some(Self { id: id(&segments, &kind), indexes, changes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_url_of_a_file_leads_to_its_index() {
        for (path, id, index) in [
            (
                "/packages/ab/My_Pkg-1.0-py3-none-any.whl.metadata",
                "My_Pkg-1.0-py3-none-any.whl",
                "/simple/my-pkg/",
            ),
            ("/repo/files/a-2b-1.0.tar.gz/old-1.0.zip", "a-2b-1.0.tar.gz", "/repo/simple/a-2b/"),
            ("/root/pypi/+f/1/a-1.ZIP/", "a-1.ZIP", "/root/pypi/+simple/a/"),
            ("/npm/@s/a/-/a-1.0.0.tgz", "@s/a/-/a-1.0.0.tgz", "/npm/@s%2Fa"),
            ("/@s/a/-/@s/a-1.0.0.tgz", "@s/a/-/a-1.0.0.tgz", "/@s%2Fa"),
            ("/a/-/a-1.0.0.tgz", "a/-/a-1.0.0.tgz", "/a"),
            ("/crates/Md-5/Md-5-0.1.0-rc-1.crate", "md-5-0.1.0-rc-1.crate", "/md/-5/md-5"),
            ("/api/v1/crates/syn/2.0.0/download", "syn-2.0.0.crate", "/index/3/s/syn"),
            ("/a.test/!b/@v/v1.0.0.zip", "a.test/!b/@v/v1.0.0", "/a.test/!b/@v/v1.0.0.info"),
            ("/c/noarch/a-1-0.tar.bz2", "c/noarch/a-1-0.tar.bz2", "/c/noarch/repodata.json"),
        ] {
            let file = PackageFile::parse(path).unwrap();
            assert!(file.id == id && file.indexes.contains(&index.into()), "{path}: {file:?}");
        }
        for path in
            ["/", "/data.tar.gz", "/archive/v1.2.zip", "/simple/a-1/", "/a/@v/list", "/-/a.tgz"]
        {
            assert_eq!(PackageFile::parse(path), None, "{path}");
        }
    }
}
