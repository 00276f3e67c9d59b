//! PyPI's simple index, in which only the JSON form has dates (PEP 700), and its own JSON API.

use hyper::header::HeaderValue;
use serde_json::{Value, json};

use super::PackageFile;
use super::index::{self, Index, Sieve};
use super::json::Members;

pub(super) const JSON: &str = "application/vnd.pypi.simple.v1+json";
/// HTML is asked for only to tell an index without dates from a page that is no index.
pub(super) const ACCEPT: HeaderValue =
    HeaderValue::from_static("application/vnd.pypi.simple.v1+json, text/html;q=0.01");

pub(super) fn is_simple(path: &str, accept: &str) -> bool {
    let mut segments = path.split('/').filter(|it| !it.is_empty()).rev();
    let is_project = segments.next().is_some_and(|it| path.ends_with('/') || !it.contains('.'));
    accept.contains("application/vnd.pypi.simple")
        || is_project && matches!(segments.next(), Some("simple" | "+simple"))
}

/// As in PEP 503.
pub(super) fn normalise(name: &str) -> String {
    name.split(['-', '_', '.'])
        .filter(|it| !it.is_empty())
        .collect::<Vec<_>>()
        .join("-")
        .to_lowercase()
}

pub(super) fn links_files(html: &[u8]) -> bool {
    let links =
        memchr::memmem::find_iter(html, "href=").map(|at| &html[at + 5..html.len().min(at + 2000)]);
    let mut urls =
        links.filter_map(|link| link.get(1..)?.split(|byte| b">\"'#? ".contains(byte)).next());
    urls.any(|url| PackageFile::id_of(&String::from_utf8_lossy(url)).is_some())
}

/// The files that are old enough.
fn sift<'a>(mut files: Members<'a>, field: &str, sieve: &mut Sieve) -> Members<'a> {
    files.all.retain(|(_, file)| {
        Members::of(file).is_some_and(|file| sieve.keeps(file.get("url"), file.date(field)))
    });
    files
}

pub(super) fn filter_simple(page: &Members<'_>, accept: &str, sieve: &mut Sieve) -> Option<Index> {
    let files: Members<'_> =
        page.get::<Members<'_>>("meta")?.raw("api-version").and(page.get("files"))?;
    files
        .all
        .iter()
        .all(|(_, it)| {
            Members::of(it).is_some_and(|it| it.raw("filename").and(it.raw("url")).is_some())
        })
        .then_some(())?;
    let files = sift(files, "upload-time", sieve);
    let each = || files.all.iter().filter_map(|(_, file)| Members::of(file));
    if !accept.contains("json") {
        let links: String = each().map(|file| link(&file)).collect();
        let body = format!("<!DOCTYPE html>\n<html><body>\n{links}</body></html>\n").into();
        return Some(Index::Filtered { kind: "text/html", body });
    }
    let mut filtered = page.clone();
    filtered.set("files", &files);
    if let Some(mut versions) = page.get::<Members<'_>>("versions") {
        let names: Vec<String> = each().filter_map(|file| file.get("filename")).collect();
        let stems =
            names.iter().map(|name| name.trim_end_matches(".tar.gz").trim_end_matches(".zip"));
        let kept: std::collections::HashSet<_> = stems.flat_map(|stem| stem.split('-')).collect();
        versions.all.retain(|(_, version)| kept.contains(version.get().trim_matches('"')));
        filtered.set("versions", &versions);
    }
    Some(Index::Filtered { kind: JSON, body: filtered.to_vec() })
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// A file in the HTML form.
fn link(file: &Members<'_>) -> String {
    let digest = |name| {
        file.get::<Members<'_>>(name)?.get::<String>("sha256").map(|it| format!("sha256={it}"))
    };
    let mut href = file.get::<String>("url").unwrap_or_default();
    if let Some(digest) = digest("hashes").filter(|_| !href.contains('#')) {
        href = format!("{href}#{digest}");
    }
    let attribute = |name: &'static str| {
        let flag = || {
            file.get::<bool>(name)
                .filter(|&it| it)
                .map(|_| if name == "yanked" { "" } else { "true" }.to_owned())
        };
        Some(format!(
            " data-{name}=\"{}\"",
            escape(&file.get(name).or_else(|| digest(name)).or_else(flag)?)
        ))
    };
    let attributes: String = ["requires-python", "upload-time", "yanked", "core-metadata"]
        .into_iter()
        .filter_map(attribute)
        .collect();
    format!(
        "<a href=\"{}\"{attributes}>{}</a><br>\n",
        escape(&href),
        escape(&file.get::<String>("filename").unwrap_or_default())
    )
}

/// `/pypi/NAME/json` and `/pypi/NAME/VERSION/json`.
pub(super) fn filter_project(project: &Members<'_>, sieve: &mut Sieve) -> Option<Index> {
    const FIELD: &str = "upload_time_iso_8601";
    let (info, urls): (Members<'_>, Members<'_>) = project.get("info").zip(project.get("urls"))?;
    let name = info.raw("version").and(info.get::<Value>("name"))?;
    let (mut filtered, urls) = (project.clone(), sift(urls, FIELD, sieve));
    filtered.set("urls", &urls);
    let mut newest = None;
    if let Some(releases) = project.get::<Members<'_>>("releases") {
        let mut kept = std::collections::BTreeMap::new();
        for (version, files) in &releases.all {
            let files = sift(Members::of(files).unwrap_or_default(), FIELD, sieve);
            let first =
                files.all.iter().filter_map(|(_, file)| Members::of(file)?.date(FIELD)).min();
            if first.is_some() {
                let is_final = version.bytes().all(|it| it.is_ascii_digit() || it == b'.');
                newest = newest.max(Some((is_final, first, version.clone())));
                kept.insert(version.clone(), files);
            }
        }
        filtered.set("releases", &kept);
        // All else that `info` has is of the later release.
        if let Some((.., version)) = newest.as_ref().filter(|_| urls.all.is_empty()) {
            filtered.set("info", &json!({"name": name, "version": version}));
            filtered.set("urls", &kept[version]);
        }
    }
    // Each names the release that mends it.
    filtered.remove("vulnerabilities");
    Some(match urls.all.is_empty() && newest.is_none() {
        true => Index::Later,
        false => Index::Filtered { kind: index::JSON, body: filtered.to_vec() },
    })
}
