//! Serves an apt archive from a mirror that has its snapshots. Its indexes are signed, so they cannot
//! be filtered.

use std::str::FromStr;
use std::sync::Arc;

use hyper::{Uri, header};

use super::{Dated, PackageFile};
use crate::dial::Dialer;
use crate::message::{Head, Response, Result, Stop, plain_path, text};
use crate::upstream::Upstream;

const DATE: &str = "{date}";

/// An archive, and where its snapshots are: `HOST/PATH=URL`.
#[derive(Clone, Debug)]
pub struct AptSnapshot {
    pub(crate) host: String,
    /// With a slash at each end.
    path: String,
    /// With [`DATE`], and without a slash at its end.
    mirror: String,
}

impl FromStr for AptSnapshot {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let parse = || {
            let (archive, mirror) = text.trim().split_once('=')?;
            let archive =
                archive.trim().trim_start_matches("https://").trim_start_matches("http://");
            let (archive, mirror) = (
                format!("http://{archive}/").parse::<Uri>().ok()?,
                mirror.trim().trim_end_matches('/'),
            );
            let example = url::Url::parse(&mirror.replace(DATE, "0")).ok()?;
            let is_fit = mirror.contains(DATE)
                && matches!(example.scheme(), "http" | "https")
                && example.query().is_none();
            let (host, path) =
                (coppice_net::canonical(archive.host()?), plain_path(archive.path())?);
            (is_fit && example.password().is_none()).then(|| Self {
                host,
                path,
                mirror: mirror.into(),
            })
        };
        parse().ok_or_else(|| {
            format!("`{text}` is not HOST/PATH=URL, with {DATE} and no password in the URL")
        })
    }
}

impl AptSnapshot {
    /// What follows the archive's own path, from its slash on.
    fn rest(&self, head: &Head) -> Option<String> {
        let path = plain_path(head.uri.path()).filter(|_| head.host() == self.host)?;
        Some(super::file::join(&path.strip_prefix(&self.path)?.split('/').collect::<Vec<_>>()))
    }

    /// Whether it goes to the mirror itself, where it could name any date.
    fn is_direct(&self, head: &Head, path: &str) -> bool {
        let start = self.mirror.split(DATE).next().and_then(|it| it.parse::<Uri>().ok());
        start.is_some_and(|it| it.host() == Some(head.host()) && path.starts_with(it.path()))
    }
}

fn is_index(head: &Head, path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or_default();
    let (stem, extension) = name.split_once('.').unwrap_or((name, ""));
    let is_apts = path.contains("/dists/")
        || text(&head.headers, header::USER_AGENT).contains("APT-")
        || ["gpg", "gz", "xz", "bz2", "lzma", "lz4", "zst"].contains(&extension);
    name == "InRelease" || matches!(stem, "Release" | "Packages" | "Sources") && is_apts
}

impl Dated<'_> {
    fn snapshot(&self, head: &Head) -> Option<(&AptSnapshot, String)> {
        let all = self.gateway.shared.config.apt_snapshots.iter();
        all.filter_map(|it| Some((it, it.rest(head)?))).min_by_key(|(_, rest)| rest.len())
    }

    pub(crate) fn has_snapshot(&self, head: &Head) -> bool {
        self.snapshot(head).is_some()
    }

    /// `None` unless it is for an apt archive.
    pub(super) async fn answer_apt(&self, head: &Head) -> Option<Result<Response>> {
        let path = plain_path(head.uri.path())?;
        let Some((snapshot, rest)) = self.snapshot(head) else {
            let mut all = self.gateway.shared.config.apt_snapshots.iter();
            let why = match all.any(|it| it.is_direct(head, &path)) {
                true => {
                    "with coppice.as-of, the snapshot mirror is reached only under its archive's own name"
                }
                false if is_index(head, &path) => {
                    "coppice.as-of needs a snapshot of this apt archive, which the node's operator names with --apt-snapshot"
                }
                false => return None,
            };
            return Some(Err(Stop::refused(why)));
        };
        let date = self.cutoff.strftime("%Y%m%dT%H%M%SZ").to_string();
        let url = format!("{}{rest}", snapshot.mirror.replace(DATE, &date));
        let Some(mirrored) = head.get(&url).filter(|_| head.is_read()) else {
            return Some(Err(Stop::refused("an apt archive can only be read")));
        };
        let as_node =
            Upstream::new(Arc::new(Dialer::new(self.gateway.clone(), None)), false, false);
        // The snapshot of a date that is yet to come still changes.
        Some(match PackageFile::id_of(&path).is_some() || self.cutoff < jiff::Timestamp::now() {
            true => self.cached(head, &url, as_node.fetch(mirrored), &|_| Ok(())).await,
            false => as_node.fetch(mirrored).await,
        })
    }
}
