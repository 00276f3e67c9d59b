//! Tells which kind of index a document is, and takes out what came after a date.

use std::io::Read;

use jiff::Timestamp;

use super::json::Members;
use super::{conda, crates, go, npm, pypi};

/// Of an index, also once it is decompressed.
pub(super) const MAX_INDEX: u64 = 512 << 20;
pub(super) const JSON: &str = "application/json";
const GZIP: [u8; 2] = [0x1f, 0x8b];
const ZSTD: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

#[derive(Debug, PartialEq)]
pub enum Index {
    /// It is no index, or has nothing to hide.
    Other,
    Filtered {
        kind: &'static str,
        body: Vec<u8>,
    },
    /// It is about one release, whose file is at this URL.
    Release(String),
    /// All that it tells of came later.
    Later,
    Undated,
}

impl Index {
    pub(super) fn without_body(self) -> Self {
        match self {
            Self::Filtered { kind, .. } => Self::Filtered { kind, body: Vec::new() },
            other => other,
        }
    }
}

/// Decides on each file of an index, and notes the dates.
pub(super) struct Sieve {
    cutoff: Timestamp,
    dates: Vec<(String, Timestamp)>,
    has_undated: bool,
}

impl Sieve {
    /// A file without a date could be of any, and so goes.
    pub(super) fn keeps(&mut self, url: Option<String>, at: Option<Timestamp>) -> bool {
        self.has_undated |= at.is_none();
        self.dates.extend(at.map(|at| (url.unwrap_or_default(), at)));
        at.is_some_and(|at| at <= self.cutoff)
    }
}

fn decompress(reader: impl Read) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    match reader.take(MAX_INDEX + 1).read_to_end(&mut bytes) {
        Ok(len) if len as u64 <= MAX_INDEX => Ok(bytes),
        Ok(_) => Err(format!("the gateway filters indexes of up to {} MiB", MAX_INDEX >> 20)),
        Err(error) => Err(format!("its compression is damaged: {error}")),
    }
}

/// Also returns when each file was published, by a URL that may be relative to the document's.
#[allow(clippy::type_complexity, reason = "it is a pair")]
pub fn filter(
    path: &str,
    accept: &str,
    mut bytes: Vec<u8>,
    cutoff: Timestamp,
) -> Result<(Index, Vec<(String, Timestamp)>), String> {
    let is_zstd = bytes.starts_with(&ZSTD);
    if bytes.starts_with(&GZIP) {
        bytes = decompress(flate2::read::MultiGzDecoder::new(&bytes[..]))?;
    } else if is_zstd {
        bytes = decompress(zstd::Decoder::new(&bytes[..]).map_err(|error| error.to_string())?)?;
    }
    let mut sieve = Sieve { cutoff, dates: Vec::new(), has_undated: false };
    let found = match serde_json::from_slice::<Members<'_>>(&bytes) {
        Ok(document) if conda::is_index(path) => {
            Some(conda::filter(&document, is_zstd, &mut sieve)?)
        }
        Err(error) if conda::is_index(path) => {
            return Err(format!("it is no conda index: {error}"));
        }
        Ok(document) => (pypi::filter_simple(&document, accept, &mut sieve))
            .or_else(|| pypi::filter_project(&document, &mut sieve))
            .or_else(|| npm::filter(&document, accept, &mut sieve))
            .or_else(|| go::filter(&document, path, &mut sieve)),
        Err(_) => {
            (pypi::is_simple(path, accept) && pypi::links_files(&bytes)).then_some(Index::Undated)
        }
    };
    let index = found.or_else(|| crates::filter(&bytes, &mut sieve)).unwrap_or(Index::Other);
    Ok(if sieve.has_undated && sieve.dates.is_empty() {
        (Index::Undated, Vec::new())
    } else {
        (index, sieve.dates)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const OLD: &str = "2024-01-01T00:00:00Z";
    const NEW: &str = "2024-06-01T00:00:00.5Z";

    fn index(path: &str, accept: &str, document: impl ToString) -> Index {
        filter(path, accept, document.to_string().into(), "2024-03-01T00:00:00Z".parse().unwrap())
            .unwrap()
            .0
    }

    fn text(path: &str, accept: &str, document: impl ToString) -> String {
        let Index::Filtered { body, .. } = index(path, accept, document) else {
            panic!("it was not filtered")
        };
        String::from_utf8(body).unwrap()
    }

    fn value(path: &str, document: Value) -> Value {
        serde_json::from_str(&text(path, pypi::JSON, document)).unwrap()
    }

    #[test]
    fn a_simple_index_keeps_its_old_files_in_either_form() {
        let old = json!({"filename": "a-1.0.tar.gz", "url": "a-1.0.tar.gz?\"", "upload-time": OLD,
            "hashes": {"sha256": "00"}, "requires-python": ">=3", "yanked": false, "core-metadata": true});
        let new = json!({"filename": "a-1.0.1-py3-none-any.whl", "url": "b", "upload-time": NEW});
        let page = json!({"meta": {"api-version": "1.1"}, "name": "a", "versions": ["1.0", "1.0.1"], "files": [old, new]});
        let filtered = value("/simple/a/", page.clone());
        assert_eq!((&filtered["files"], &filtered["versions"]), (&json!([old]), &json!(["1.0"])));
        let link = r#"<a href="a-1.0.tar.gz?&quot;#sha256=00" data-requires-python="&gt;=3" data-upload-time="2024-01-01T00:00:00Z" data-core-metadata="true">a-1.0.tar.gz</a>"#;
        let html = text("/simple/a/", "text/html", page);
        assert!(html.contains(link) && !html.contains("1.0.1"), "{html}");
        assert_eq!(index("/simple/a/", "", html), Index::Undated);
        assert_eq!(index("/simple/a/", "", "<p>An ordinary page on a-1.0.tar.gz"), Index::Other);
    }

    #[test]
    fn a_project_tells_nothing_of_its_later_release() {
        let files = |at| json!([{"url": "u", "upload_time_iso_8601": at}]);
        let mut project = json!({"info": {"name": "a", "version": "2", "description": "the fix"},
            "urls": files(NEW), "releases": {"1": files(OLD), "2": files(NEW)}});
        let expected = json!({"info": {"name": "a", "version": "1"}, "urls": files(OLD), "releases": {"1": files(OLD)}});
        assert_eq!(value("/pypi/a/json", project.clone()), expected);
        project.as_object_mut().unwrap().remove("releases");
        assert_eq!(index("/pypi/a/2/json", "", project), Index::Later);
    }

    #[test]
    fn latest_goes_back_to_the_highest_release_of_then() {
        let mut package = json!({"name": "a", "readme": "the fix", "dist-tags": {"latest": "2.0.0", "next": "2.0.0"},
            "versions": {"1.10.0": {}, "1.9.0": {}, "2.0.0-rc.1": {}, "2.0.0": {}},
            "time": {"modified": NEW, "1.10.0": OLD, "1.9.0": OLD, "2.0.0-rc.1": OLD, "2.0.0": NEW}});
        let filtered = value("/a", package.clone());
        assert_eq!(filtered["dist-tags"], json!({"latest": "1.10.0"}));
        assert!(
            !["\"2.0.0\"", "fix", NEW].iter().any(|it| filtered.to_string().contains(it)),
            "{filtered}"
        );
        package.as_object_mut().unwrap().remove("time");
        assert_eq!(index("/a", "", package), Index::Undated);
    }

    #[test]
    fn crates_conda_and_go_go_by_their_own_dates() {
        let line = |version, at| {
            json!({"name": "a", "vers": version, "cksum": "0", "pubtime": at}).to_string()
        };
        assert_eq!(
            text("/1/a", "", [line("1.0.0", OLD), line("2.0.0", NEW)].join("\n")),
            line("1.0.0", OLD) + "\n"
        );
        assert_eq!(index("/1/a", "", line("2.0.0", NEW)), Index::Later);
        let packages = json!({"ms": {"timestamp": 1_600_000_000_000u64}, "s": {"timestamp": 1_800_000_000}, "ancient": {}});
        let filtered = value("/c/noarch/repodata.json", json!({"packages.conda": packages}));
        assert_eq!(
            filtered["packages.conda"].as_object().unwrap().keys().collect::<Vec<_>>(),
            ["ancient", "ms"]
        );
        assert_eq!(index("/m/@v/v2.info", "", json!({"Version": "v2", "Time": NEW})), Index::Later);
        assert_eq!(
            index("/api", "", json!({"files": [1], "Time": NEW, "versions": {"a": 1}})),
            Index::Other
        );
    }
}
