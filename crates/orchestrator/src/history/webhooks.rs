//! Posts the notices in the catalog to the operator's URLs, at least once and in order.
//!
//! In a cluster one node at a time posts to a URL, and it posts every node's notices.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_catalog::NoticeRow;
use coppice_model::{Context, Error, Result, ids};
use coppice_protocol::error_chain;
use coppice_store::Store;
use futures_util::future::join_all;
use parking_lot::Mutex;
use reqwest::{Client, Url};
use ring::hmac;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

const TIME_LIMIT: Duration = Duration::from_secs(10);
/// The first and the longest pause after a failure.
const BACKOFF: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(15)];
/// How often a node looks for notices that another has left.
const POLL: Duration = Duration::from_secs(2);
const PAGE: u32 = 256;
/// A node begins posts for `TURN` after it asked for the lock, so the last ends within the lock.
const TURN: Duration = Duration::from_secs(3);
const LOCK_SECONDS: u32 = 15;
/// These statuses are about one notice. It is given up after so many of them, since it would hold
/// up all the others.
const REFUSALS: [u16; 3] = [400, 413, 422];
const MOST_REFUSALS: u32 = 5;

#[derive(Clone, Default)]
pub struct Webhooks {
    pub urls: Vec<String>,
    /// Signs each body, with HMAC-SHA256.
    pub secret: Option<String>,
}

pub(super) struct Receiver {
    /// What the catalog knows it by. Its URL may hold a secret.
    pub(super) id: String,
    url: Url,
    client: Client,
    key: Option<hmac::Key>,
    store: Arc<Store>,
    added: Notify,
    /// By the ID of a notice.
    refusals: Mutex<HashMap<String, u32>>,
}

impl Webhooks {
    pub(super) fn receivers(&self, store: &Arc<Store>) -> Result<Vec<Arc<Receiver>>> {
        let key = self.secret.as_ref().map(|it| hmac::Key::new(hmac::HMAC_SHA256, it.as_bytes()));
        let receiver = |text: &String| {
            let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
            let url = url.ok_or_else(|| {
                Error::Invalid(format!("the webhook `{text}` is not an HTTP URL"))
            })?;
            let client = coppice_http::client(|| Client::builder().timeout(TIME_LIMIT), &[]);
            Ok(Arc::new(Receiver {
                id: ids::digest(text),
                url,
                client: client.step("make an HTTP client")?,
                key: key.clone(),
                store: store.clone(),
                added: Notify::new(),
                refusals: Mutex::default(),
            }))
        };
        BTreeSet::from_iter(&self.urls).into_iter().map(receiver).collect()
    }
}

impl Receiver {
    pub(super) fn wake(&self) {
        self.added.notify_one();
    }

    pub(super) async fn keep_delivering(self: Arc<Self>) {
        let idle = if self.store.ownership.is_shared() { POLL } else { Duration::MAX };
        let mut pause = BACKOFF[0];
        loop {
            match self.take_turn().await {
                Ok(has_posted) => {
                    pause = BACKOFF[0];
                    if !has_posted {
                        let _ = timeout(idle, self.added.notified()).await;
                    }
                }
                Err(error) => {
                    if pause == BACKOFF[0] {
                        let (host, error) = (self.url.host_str(), error_chain(&error));
                        tracing::warn!(host, error, "a webhook fails; its notices wait");
                    }
                    sleep(pause).await;
                    pause = (2 * pause).min(BACKOFF[1]);
                }
            }
        }
    }

    /// False if there is nothing to post, or another node is at it.
    async fn take_turn(&self) -> Result<bool> {
        let catalog = &self.store.catalog;
        let Some(node) = self.store.ownership.node_name() else {
            return self.post_page(Instant::now()).await;
        };
        if catalog.notices(&self.id, 1).await?.is_empty() {
            return Ok(false);
        }
        // With the node's name as its token, a node that restarts need not wait for its own lock.
        let (lock, asked) = (format!("webhook {}", self.id), Instant::now());
        if !catalog.try_lock(&lock, node, LOCK_SECONDS).await? {
            return Ok(false);
        }
        let posted = self.post_page(asked).await;
        catalog.unlock(&lock, node).await?;
        posted
    }

    async fn post_page(&self, began: Instant) -> Result<bool> {
        let page = self.store.catalog.notices(&self.id, PAGE).await?;
        let post_in_order = async |notices: Vec<NoticeRow>| {
            for notice in notices {
                if began.elapsed() > TURN {
                    break;
                }
                self.post(&notice).await?;
                self.store.catalog.remove_notice(&notice).await?;
            }
            Ok(())
        };
        let posts: Vec<_> = by_node(page).into_iter().map(post_in_order).collect();
        let has_any = !posts.is_empty();
        join_all(posts).await.into_iter().collect::<Result<()>>().map(|()| has_any)
    }

    /// Succeeds if the notice is done with: taken, or refused too often.
    async fn post(&self, NoticeRow { id, sandbox, body, .. }: &NoticeRow) -> Result<()> {
        let mut request =
            self.client.post(self.url.clone()).header("content-type", "application/json");
        if let Some(key) = &self.key {
            let signature = hex::encode(hmac::sign(key, body.as_bytes()));
            request = request.header("x-coppice-signature", format!("sha256={signature}"));
        }
        let answer = request.body(body.clone()).send().await;
        let status = answer.map_err(reqwest::Error::without_url).step("post a notice")?.status();
        let mut refusals = self.refusals.lock();
        let count = refusals.remove(id).unwrap_or(0) + 1;
        if status.is_success() {
            return Ok(());
        }
        if REFUSALS.contains(&status.as_u16()) {
            if count == MOST_REFUSALS {
                let host = self.url.host_str();
                tracing::warn!(host, sandbox, %status, "a webhook refuses a notice; dropped it");
                return Ok(());
            }
            refusals.insert(id.clone(), count);
        }
        Err(Error::Upstream(format!("it answers {status}")))
    }
}

/// Splits the start of `page` into runs that can be posted side by side, one for each node. It
/// stops where a sandbox has changed nodes, since that one's later notices must not pass its earlier.
fn by_node(page: Vec<NoticeRow>) -> Vec<Vec<NoticeRow>> {
    let (mut runs, mut nodes) = (BTreeMap::<_, Vec<_>>::new(), HashMap::new());
    for notice in page {
        if *nodes.entry(notice.sandbox.clone()).or_insert(notice.node.clone()) != notice.node {
            break;
        }
        runs.entry(notice.node.clone()).or_default().push(notice);
    }
    runs.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_posted_side_by_side_until_a_sandbox_has_moved() {
        let page =
            [("a", "x"), ("b", "y"), ("a", "z"), ("b", "x"), ("b", "y")].map(|(node, it)| {
                let (hook, id, body) = Default::default();
                NoticeRow { hook, id, node: node.into(), sandbox: it.into(), body }
            });
        let [first, second, third, ..] = page.clone();
        assert_eq!(by_node(page.into()), [vec![first, third], vec![second]]);
    }
}
