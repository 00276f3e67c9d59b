//! An npm registry's documents. Only the full one of a package has dates.

use std::collections::{HashMap, HashSet};

use hyper::header::{self, HeaderValue};
use semver::Version;

use super::Dated;
use super::examine::Examined;
use super::index::{Index, JSON, Sieve};
use super::json::{Members, date};
use crate::message::{Head, Response, Result};

pub(super) const ABBREVIATED: &str = "application/vnd.npm.install-v1+json";
pub(super) const ACCEPT: HeaderValue = HeaderValue::from_static("application/json, */*;q=0.1");

/// In place of an `Accept`, it has only the latest release left of a package.
const ONLY_LATEST: &str = "latest";

fn tarball(release: &Members<'_>) -> Option<String> {
    release.get::<Members<'_>>("dist")?.get("tarball")
}

pub(super) fn filter(package: &Members<'_>, accept: &str, sieve: &mut Sieve) -> Option<Index> {
    let (Some(mut versions), Some(mut tags)) =
        (package.get::<Members<'_>>("versions"), package.get::<Members<'_>>("dist-tags"))
    else {
        return package.raw("version").and(tarball(package)).map(Index::Release);
    };
    let (mut times, count) =
        (package.get::<Members<'_>>("time").unwrap_or_default(), versions.all.len());
    let dates: HashMap<_, _> = times
        .all
        .iter()
        .map(|(version, at)| (version.clone(), date(at.get().trim_matches('"'))))
        .collect();
    versions.all.retain(|(version, release)| {
        sieve.keeps(
            Members::of(release).as_ref().and_then(tarball),
            dates.get(version).copied().flatten(),
        )
    });
    if versions.all.is_empty() {
        return Some(if count == 0 { Index::Other } else { Index::Later });
    }
    let kept: HashSet<_> = versions.all.iter().map(|(version, _)| version.as_str()).collect();
    let today = tags.get::<String>("latest").and_then(|it| it.parse::<Version>().ok());
    times.all.retain(|(version, _)| version == "created" || kept.contains(&**version));
    tags.all.retain(|(_, version)| kept.contains(version.get().trim_matches('"')));
    // A registry does not tell where a tag used to point.
    let candidates = kept.iter().filter_map(|&text| Some((text.parse::<Version>().ok()?, text)));
    let best = candidates.max_by_key(|(it, _)| {
        (it.pre.is_empty(), today.as_ref().is_none_or(|today| it <= today), it.clone())
    });
    if let Some((_, latest)) = best.filter(|_| tags.raw("latest").is_none()) {
        tags.set("latest", &latest);
    }
    if accept == ONLY_LATEST {
        let release = versions.raw(&tags.get::<String>("latest")?)?;
        return Some(Index::Filtered { kind: JSON, body: release.get().into() });
    }
    let mut filtered = package.clone();
    [("versions", &versions), ("time", &times), ("dist-tags", &tags)]
        .into_iter()
        .for_each(|(name, it)| filtered.set(name, it));
    if versions.all.len() < count {
        // It is that of the newest release.
        filtered.remove("readme");
    }
    Some(Index::Filtered { kind: JSON, body: filtered.to_vec() })
}

impl Dated<'_> {
    /// The release that was the latest then, if `head` asks for `NAME/latest`.
    pub(super) async fn npm_latest(&self, head: &Head) -> Option<Result<Response>> {
        let mut package = head.get(head.uri.path().strip_suffix("/latest")?)?;
        package.headers.insert(header::ACCEPT, ACCEPT);
        let answer = self.upstream.fetch(package.clone()).await.ok()?;
        package.headers.insert(header::ACCEPT, HeaderValue::from_static(ONLY_LATEST));
        match self.examine(&package, answer).await {
            Ok(Examined::Filtered(release)) => Some(Ok(release)),
            other => other.err().map(Err),
        }
    }
}
