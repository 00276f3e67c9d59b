//! Remembers the answers to requests that have an `Idempotency-Key`, so that each is done once.

use std::sync::Arc;

use coppice_model::{Error, Idempotency, Result};
use coppice_protocol::error_chain;

use super::History;

impl History {
    /// Runs `work` unless it has been run under this key, and returns its answer of now or then.
    /// A repeat waits for the first, on whichever node that is. Work that fails must have made
    /// nothing, and leaves the key free.
    pub async fn once<E: Send + 'static>(
        self: &Arc<Self>,
        owner: String,
        Idempotency { key, request }: Idempotency,
        work: impl Future<Output = std::result::Result<String, E>> + Send + 'static,
    ) -> Result<std::result::Result<String, E>> {
        let alone = self.store.exclusive(format!("request {owner} {key}")).await?;
        // Detached, since the client that hangs up is the one that will ask again.
        self.store
            .tasks
            .detached(self, |this| async move {
                let (_alone, catalog) = (alone, &this.store.catalog);
                if !catalog.add_request(&owner, &key, &request).await? {
                    return match catalog.request(&owner, &key).await? {
                        Some((first, _)) if first != request => Err(Error::Mismatch),
                        Some((_, Some(answer))) => Ok(Ok(answer)),
                        // The lock was free, so the node of the first has died or been cut off.
                        _ => Err(Error::OutcomeUnknown),
                    };
                }
                let outcome = work.await;
                let noted = match &outcome {
                    Ok(answer) => catalog.answer_request(&owner, &key, answer).await,
                    Err(_) => catalog.remove_request(&owner, &key).await,
                };
                if let Err(error) = noted {
                    tracing::warn!(error = error_chain(&error), "cannot note how a request ended");
                }
                Ok(outcome)
            })
            .await
    }
}
