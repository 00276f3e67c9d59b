//! Finds out when a package's file was published, whether or not its guest has read an index.

use headers::{HeaderMapExt, LastModified};
use hyper::header;
use jiff::Timestamp;

use super::{Dated, PackageFile, dates, pypi};
use crate::message::{Body, Head, Response, Result, Stop};

impl Dated<'_> {
    /// When an index says that it was published.
    pub(super) async fn published(
        &self,
        head: &Head,
        file: &PackageFile,
    ) -> Result<Option<Timestamp>> {
        let (gateway, known) = (self.gateway, &self.packages().dates);
        let own = dates::index_of(head.host());
        for path in
            file.indexes.iter().filter(|path| own.is_none_or(|(_, prefix)| is_under(path, prefix)))
        {
            let url = own.map_or_else(|| path.clone(), |(host, _)| format!("https://{host}{path}"));
            let Some(mut asking) = head.get(&url) else { continue };
            if known.vouched(gateway, head, &file.id).is_some() {
                break;
            }
            // Those who wait here find that the first has learnt the dates.
            let _alone = gateway
                .shared
                .store
                .tasks
                .locks
                .lock(format!("index {} {}", gateway.client.owner, asking.uri))
                .await;
            if known.vouched(gateway, head, &file.id).is_some() {
                break;
            }
            asking.headers.insert(
                header::ACCEPT,
                if pypi::is_simple(path, "") { pypi::ACCEPT } else { super::npm::ACCEPT },
            );
            let answer = match self.upstream.fetch(asking.clone()).await {
                Ok(answer) if answer.status().is_server_error() => {
                    return Err(Stop::failed(format!(
                        "its index answered {}, so its date is not known",
                        answer.status()
                    )));
                }
                Ok(answer) => answer,
                Err(stop) if stop.status.is_server_error() => return Err(stop),
                Err(_) => continue,
            };
            self.examine(&asking, answer).await?;
        }
        Ok(known.of(gateway, head, &file.id))
    }

    pub(super) async fn answer_file(
        &self,
        head: Head,
        body: Body,
        file: &PackageFile,
    ) -> Result<Response> {
        let published = self.published(&head, file).await?;
        if published.is_some_and(|at| at > self.cutoff) {
            return Err(self.too_new(&file.id));
        }
        // No file was published after it last changed, so that is the last resort.
        let is_old = |headers: &hyper::HeaderMap| {
            let modified = headers
                .typed_get::<LastModified>()
                .and_then(|it| Timestamp::try_from(std::time::SystemTime::from(it)).ok());
            match published.or(modified).is_some_and(|at| at <= self.cutoff) {
                true => Ok(()),
                false => Err(Stop::refused(format!(
                    "neither an index nor its Last-Modified shows that {:.200} is as old as coppice.as-of, {:.0}",
                    file.id, self.cutoff
                ))),
            }
        };
        if head.is_read() && !file.changes {
            let whole = head.get("").ok_or_else(Stop::unclear_path)?;
            return self.cached(&head, "", self.upstream.fetch(whole), &is_old).await;
        }
        let answer = self.upstream.send(head, body).await?;
        if answer.status().is_success() {
            is_old(answer.headers()).map(|()| answer)
        } else {
            Ok(answer)
        }
    }
}

/// Whether `path` is one of those that a public index, whose paths begin with `prefix`, could have.
fn is_under(path: &str, prefix: &str) -> bool {
    path.starts_with(prefix)
        && !["/crates/", "/api/", "/index/"].iter().any(|it| path.starts_with(it))
}
