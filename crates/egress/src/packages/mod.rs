//! Shows package indexes as they were at a date, and refuses the files that came later.
//!
//! An index is known by its content, and a package's file by its path, so any mirror is covered. A
//! file passes only if something shows that it is old enough.

mod apt;
mod cache;
mod conda;
mod crates;
mod dates;
mod examine;
mod file;
mod go;
mod index;
mod json;
mod npm;
mod pypi;
mod verdict;

pub use apt::AptSnapshot;
pub use file::PackageFile;
pub use index::{Index, filter};

use std::sync::Arc;

use hyper::StatusCode;
use hyper::header::{self, HeaderValue};
use jiff::Timestamp;

use self::cache::Downloads;
use self::dates::Dates;
use self::examine::Examined;
use crate::content::CONDITIONS;
use crate::gateway::Gateway;
use crate::message::{Body, Head, Response, Result, Stop, plain_path, text};
use crate::upstream::Upstream;

/// What the sandboxes of a node share.
#[derive(Default)]
pub(crate) struct Packages {
    dates: Dates,
    downloads: Downloads,
}

/// The network as of `cutoff`, for one request.
pub(crate) struct Dated<'a> {
    pub(crate) gateway: &'a Arc<Gateway>,
    pub(crate) upstream: &'a Upstream,
    pub(crate) cutoff: Timestamp,
}

impl Dated<'_> {
    fn packages(&self) -> &Packages {
        &self.gateway.shared.packages
    }

    fn too_new(&self, what: &str) -> Stop {
        Stop::refused(format!("{what:.200} was published after coppice.as-of, {:.0}", self.cutoff))
    }

    pub(crate) async fn answer(&self, mut head: Head, body: Body) -> Result<Response> {
        let path = plain_path(head.uri.path()).ok_or_else(Stop::unclear_path)?;
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Some(answer) = self.answer_apt(&head).await {
            return answer;
        } else if let Some(file) = PackageFile::parse(&path) {
            return self.answer_file(head, body, &file).await;
        } else if !head.is_read() {
            return self.upstream.send(head, body).await;
        } else if let Some(answer) = self.answer_go(&head, &path).await {
            return answer;
        } else if let Some(answer) = self.answer_conda(&head, &path).await {
            return answer;
        }
        // An index may give a file any URL.
        let listed = self.packages().dates.of(self.gateway, &head, &path);
        if listed.is_some_and(|at| at > self.cutoff) {
            return Err(self.too_new("that file"));
        }
        // What the guest has from earlier may be unfiltered.
        let mut asking = head.clone();
        asking.remove(&CONDITIONS);
        let is_simple = pypi::is_simple(&path, text(&head.headers, header::ACCEPT));
        if is_simple || text(&head.headers, header::ACCEPT).contains(npm::ABBREVIATED) {
            asking
                .headers
                .insert(header::ACCEPT, if is_simple { pypi::ACCEPT } else { npm::ACCEPT });
        }
        let answer = self.upstream.send(asking.clone(), body).await?;
        let kind = text(answer.headers(), header::CONTENT_TYPE);
        // The files of Cargo's index have no type of their own, and no extension.
        let is_bare = (kind.is_empty() || kind.starts_with("text/plain")) && !path.contains('.');
        if answer.status() != StatusCode::PARTIAL_CONTENT
            || !(is_simple || is_bare || kind.contains("json"))
        {
            return self.shown(&head, self.examine(&head, answer).await?).await;
        }
        // It may be a part of an index.
        asking.remove(&[header::RANGE, header::IF_RANGE]);
        match self.examine(&head, self.upstream.send(asking, Body::default()).await?).await? {
            Examined::Other(_) => Ok(answer),
            examined => self.shown(&head, examined).await,
        }
    }

    /// What the guest gets of an answer that may have been an index.
    async fn shown(&self, head: &Head, examined: Examined) -> Result<Response> {
        match examined {
            Examined::Other(response) | Examined::Filtered(response) => Ok(response),
            Examined::Release(url, response) => {
                let file = head
                    .get(&url)
                    .and_then(|it| Some((PackageFile::parse(&plain_path(it.uri.path())?)?, it)));
                match file {
                    Some((file, at))
                        if self.published(&at, &file).await?.is_some_and(|at| at > self.cutoff) =>
                    {
                        self.npm_latest(head).await.unwrap_or_else(|| Err(self.too_new(&file.id)))
                    }
                    _ => Ok(response),
                }
            }
            Examined::Later => {
                Err(Stop { status: StatusCode::NOT_FOUND, ..self.too_new("all of it") })
            }
            Examined::Undated => Err(Stop::refused(format!(
                "the index at {} gives no dates, which coppice.as-of needs: use another, or put it in coppice.live",
                head.host()
            ))),
        }
    }
}
