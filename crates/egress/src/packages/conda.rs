//! A conda channel's `repodata.json`, whose dates are those of the packages' builds.

use hyper::StatusCode;
use jiff::Timestamp;

use super::Dated;
use super::index::{Index, JSON, Sieve};
use super::json::Members;
use crate::message::{Head, Response, Result, Stop};

/// A larger timestamp is in milliseconds.
const LAST_SECOND: f64 = 253_402_300_799.0;

pub(super) fn is_index(path: &str) -> bool {
    ["/repodata.json", "/repodata.json.zst"].iter().any(|it| path.ends_with(it))
}

pub(super) fn filter(
    index: &Members<'_>,
    compresses: bool,
    sieve: &mut Sieve,
) -> std::result::Result<Index, String> {
    let mut filtered = index.clone();
    for name in ["packages", "packages.conda"].into_iter().filter(|name| index.raw(name).is_some())
    {
        let mut packages: Members<'_> = index.get(name).ok_or("its packages cannot be read")?;
        packages.all.retain(|(file, package)| {
            // Packages have had a timestamp since 2017.
            let stamp =
                Members::of(package).and_then(|it| it.get::<f64>("timestamp")).unwrap_or(0.0);
            let since = jiff::SignedDuration::try_from_secs_f64(if stamp > LAST_SECOND {
                stamp / 1000.0
            } else {
                stamp
            });
            sieve.keeps(Some(format!("./{file}")), since.and_then(Timestamp::from_duration).ok())
        });
        filtered.set(name, &packages);
    }
    let body = filtered.to_vec();
    Ok(match compresses {
        true => Index::Filtered {
            kind: "application/zstd",
            body: zstd::bulk::compress(&body, 3).map_err(|error| error.to_string())?,
        },
        false => Index::Filtered { kind: JSON, body },
    })
}

impl Dated<'_> {
    /// `None` unless it asks for a channel's index. Filtering a large one takes seconds, so the
    /// result is cached.
    pub(super) async fn answer_conda(&self, head: &Head, path: &str) -> Option<Result<Response>> {
        let name = path.rsplit('/').next()?;
        if [
            "current_repodata.json",
            "repodata.jlap",
            "repodata.json.bz2",
            "repodata_shards",
            "repodata_from_packages",
        ]
        .iter()
        .any(|it| name.starts_with(it))
        {
            // Clients go on to the one that is filtered.
            return Some(Err(Stop {
                status: StatusCode::NOT_FOUND,
                reason: "with coppice.as-of, a channel has only repodata.json".into(),
            }));
        }
        let whole = head.get("").filter(|_| is_index(path))?;
        let make = async {
            self.shown(
                &whole,
                self.examine(&whole, self.upstream.fetch(whole.clone()).await?).await?,
            )
            .await
        };
        Some(match self.cutoff < Timestamp::now() {
            true => self.cached(head, &self.cutoff.to_string(), make, &|_| Ok(())).await,
            false => make.await,
        })
    }
}
