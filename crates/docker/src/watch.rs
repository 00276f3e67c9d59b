//! Follows one container's record, across restarts of its node and moves to another.

use std::time::Duration;

use coppice_client::{Client, Lines};
use coppice_protocol::api::SandboxInfo;
use coppice_protocol::container::Status;
use tokio::time::{Instant, sleep};

use crate::container::{Container, missing};
use crate::error::{Error, Result};

/// How long a node may be out of reach before a stream from it is given up.
const PATIENCE: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_millis(250);

/// Asks again for as long as the node is only out of reach.
pub(crate) async fn patiently<T, F: Future<Output = Result<T>>>(ask: impl Fn() -> F) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match ask().await {
            Err(error) if error.is_passing() && Instant::now() < deadline => sleep(RETRY).await,
            answer => return answer,
        }
    }
}

pub(crate) struct Watch {
    client: Client,
    lines: Lines<SandboxInfo>,
    pub(crate) latest: Container,
    /// What the node says of it, once it is gone.
    pub(crate) gone: Option<Error>,
}

impl Watch {
    pub(crate) async fn open(client: &Client, id: &str) -> Result<Self> {
        let mut lines = client.watch(id).await?;
        let first =
            lines.next().await?.ok_or_else(|| Error::new(503, "the node ended the stream"))?;
        let latest = Container::new(first).ok_or_else(|| missing(id))?;
        Ok(Self { client: client.clone(), lines, latest, gone: None })
    }

    /// Waits for a change. False once the container is gone.
    pub(crate) async fn next(&mut self) -> Result<bool> {
        if self.gone.is_some() {
            return Ok(false);
        }
        if let Some(changed) = self.lines.next().await.ok().flatten().and_then(Container::new) {
            self.latest = changed;
            return Ok(true);
        }
        let (client, id) = (&self.client, self.latest.id());
        match patiently(|| Self::open(client, id)).await {
            Ok(again) => *self = again,
            Err(error) if error.is_not_found() => {
                self.latest.status.lose_process(jiff::Timestamp::now());
                self.gone = Some(error);
            }
            Err(error) => return Err(error),
        }
        Ok(self.gone.is_none())
    }

    /// Returns when the status is so, or the container is gone.
    pub(crate) async fn until(&mut self, is_so: impl Fn(&Status) -> bool) -> Result<()> {
        while !is_so(&self.latest.status) && self.next().await? {}
        Ok(())
    }

    /// Returns when the node has recorded what envd answered, so that an inspect agrees with that.
    pub(crate) async fn until_recorded(&mut self, answered: &Status) -> Result<()> {
        self.until(|status| status.version >= answered.version).await
    }
}
