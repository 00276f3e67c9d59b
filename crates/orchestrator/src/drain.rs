//! Pauses every sandbox to the node's own disk, so that the node can stop.

use std::sync::Arc;

use coppice_protocol::api::Drained;
use coppice_protocol::error_chain;
use futures_util::future::join_all;

use crate::capture::{Flush, Keep};
use crate::error::Result;
use crate::node::Node;

impl Node {
    /// Pauses every sandbox, and refuses to start any from then on. If one cannot be paused, the
    /// node goes back to work. Otherwise it uploads what is left, unless the repository fails.
    pub async fn drain(self: &Arc<Self>) -> Result<Drained> {
        self.detached(|node| async move {
            node.take_work(false).await;
            let mut drained = Drained::default();
            node.pause_all(&mut drained).await;
            node.take_work(!drained.failed.is_empty()).await;
            Ok(drained)
        })
        .await
    }

    /// One attempt of a drain. It replaces the failures of earlier ones in `drained`.
    pub(crate) async fn pause_all(&self, drained: &mut Drained) {
        *self.open.write().await = false;
        let running = self.table.all().into_iter().filter(|status| !status.record.is_paused());
        let pauses = running.map(async |status| {
            let pause =
                status.ask(self, |sandbox| Box::pin(sandbox.pause(Keep::Everything, Flush::Try)));
            (pause.await, status.record.id.clone())
        });
        drained.failed.clear();
        for (result, id) in join_all(pauses.collect::<Vec<_>>()).await {
            match result {
                Ok(()) => drained.paused.push(id),
                Err(error) if error.is_overtaken() => {}
                Err(error) => drop(drained.failed.insert(id, error_chain(&error))),
            }
        }
        *self.open.write().await = !drained.failed.is_empty();
        if drained.failed.is_empty()
            && let Err(error) = self.until_closing(self.upload_paused()).await
        {
            tracing::warn!(error = error_chain(&error), "some layers are only on this node");
        }
    }

    async fn upload_paused(&self) -> Result<()> {
        self.store.finish_uploads().await?;
        for status in self.table.all().iter().filter(|_| self.store.member.is_some()) {
            match status.ask(self, |it| Box::pin(it.hand_over(true))).await {
                Err(error) if !error.is_overtaken() => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}
