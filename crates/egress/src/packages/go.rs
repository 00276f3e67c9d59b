//! A Go module proxy. Its list has no dates, and each version's `.info` has that of its commit.

use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use jiff::Timestamp;

use super::examine::{Examined, made};
use super::index::{Index, JSON, Sieve};
use super::json::Members;
use super::{Dated, PackageFile};
use crate::message::{Head, Response, Result, Stop, whole};

const MAX_LIST: usize = 256 << 10;
const ASKED_AT_ONCE: usize = 8;

pub(super) fn filter(info: &Members<'_>, path: &str, sieve: &mut Sieve) -> Option<Index> {
    (path.ends_with("/@latest") || path.contains("/@v/")).then_some(()).and(info.raw("Version"))?;
    // An empty URL is the document's own.
    Some(if sieve.keeps(None, info.date("Time")) { Index::Other } else { Index::Later })
}

impl Dated<'_> {
    /// `None` unless it asks for a module's versions, or its latest.
    pub(super) async fn answer_go(&self, head: &Head, path: &str) -> Option<Result<Response>> {
        let whole_head = head.get("")?;
        if let Some(module) = path.strip_suffix("/@v/list") {
            let list = |versions: Vec<(Timestamp, String)>| {
                let text: String =
                    versions.into_iter().map(|(_, version)| version + "\n").collect();
                made("text/plain", whole(text.clone()), text.len() as u64)
            };
            return Some(
                self.versions(whole_head, module)
                    .await
                    .map(|found| found.map_or_else(|it| it, list)),
            );
        }
        let module = path.strip_suffix("/@latest")?;
        let latest = async {
            let examined =
                self.examine(&whole_head, self.upstream.fetch(whole_head.clone()).await?).await?;
            let is_later = matches!(examined, Examined::Later);
            if let Some(list) = head.get("./@v/list").filter(|_| is_later)
                && let Some((at, version)) =
                    self.versions(list, module).await?.unwrap_or_default().into_iter().max()
            {
                let info = serde_json::json!({"Version": version, "Time": at}).to_string();
                return Ok(made(JSON, whole(info.clone()), info.len() as u64));
            }
            self.shown(head, examined).await
        };
        Some(latest.await)
    }

    /// Those of a list that are old enough, or else the proxy's own refusal.
    async fn versions(
        &self,
        list: Head,
        module: &str,
    ) -> Result<std::result::Result<Vec<(Timestamp, String)>, Response>> {
        let answer = self.upstream.fetch(list.clone()).await?;
        if answer.status() != StatusCode::OK {
            return Ok(Err(answer));
        }
        let mut body = Limited::new(answer.into_body(), MAX_LIST);
        let mut text = Vec::new();
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|error| Stop::failed(format!("its list of versions: {error}")))?;
            text.extend(frame.into_data().unwrap_or_default());
        }
        let text = String::from_utf8_lossy(&text);
        let is_plain = |version: &&str| {
            version.bytes().all(|it| it.is_ascii_alphanumeric() || b".-+".contains(&it))
        };
        let mut asking = Vec::new();
        for version in
            text.lines().filter_map(|line| line.split_whitespace().next()).filter(is_plain)
        {
            let escaped: String =
                version
                    .chars()
                    .map(|it| {
                        if it.is_uppercase() {
                            format!("!{}", it.to_lowercase())
                        } else {
                            it.into()
                        }
                    })
                    .collect();
            let (list, file) = (&list, PackageFile::parse(&format!("{module}/@v/{escaped}.info")));
            asking.push(async move {
                let published = match file {
                    Some(file) => self.published(list, &file).await?,
                    None => None,
                };
                Result::Ok(
                    published.filter(|&at| at <= self.cutoff).map(|at| (at, version.to_owned())),
                )
            });
        }
        let found: Vec<_> = stream::iter(asking).buffered(ASKED_AT_ONCE).try_collect().await?;
        Ok(Ok(found.into_iter().flatten().collect()))
    }
}
