//! Finds a sandbox's turns, also after its end, and tells it where its commands begin.

use std::sync::Arc;

use coppice_model::{Error, Record, Result};
use coppice_protocol::records::Turn;
use coppice_store::Snapshot;
use jiff::Timestamp;

use super::Sandboxes;
use crate::history::Transcript;
use crate::request::{Command, Request};
use crate::table::Status;

impl Sandboxes {
    /// For a request that the proxy is about to pass on. It waits for the capture of the last turn,
    /// which must not have what the request does. A command gets a transcript, if it needs one.
    pub async fn before_request(
        &self,
        status: &Status,
        is_command: bool,
    ) -> Result<Option<Transcript>> {
        let (record, mut turn) = (&status.record, None);
        match record.policy.turn_seconds {
            Some(_) if is_command => turn = Some(self.ask(record, Request::BeginTurn).await?),
            Some(_) => self.run(record, Command::Wait).await?,
            None => {}
        }
        Ok(is_command.then(|| Transcript::new(&self.services, status, turn)))
    }

    /// Oldest first.
    pub async fn turns(&self, owner: &str, id: &str) -> Result<Vec<Turn>> {
        // A capture that is under way comes first.
        let is_live = self.command(owner, id, Command::Wait).await.is_ok();
        let rows = self.services.store.catalog.turns((owner, id)).await?;
        if rows.is_empty() && !is_live {
            self.services.history.events(owner, id, None).await?;
        }
        let turns = rows.into_iter().map(|row| Turn {
            turn: row.number,
            captured_at: Timestamp::from_microsecond(row.at).unwrap_or_default(),
            stored_bytes: row.bytes,
            expires_at: row.expires_at.and_then(|at| Timestamp::from_second(at).ok()),
        });
        Ok(turns.collect())
    }

    /// The sandbox as it was at a turn.
    pub(super) async fn turn(
        &self,
        owner: &str,
        id: &str,
        number: u32,
    ) -> Result<(Record, Arc<Snapshot>)> {
        let _ = self.command(owner, id, Command::Wait).await;
        let store = &self.services.store;
        let reading = store.reading.read().await;
        let Some((record, state)) = store.catalog.turn::<Record>((owner, id), number).await? else {
            drop(reading);
            let kept = match &self.turns(owner, id).await?[..] {
                [] => {
                    "they have expired or been removed, or it lacks the metadata coppice.turns=on"
                        .into()
                }
                [first, .., last] => format!("it has those from {} to {}", first.turn, last.turn),
                [only] => format!("it has only turn {}", only.turn),
            };
            return Err(Error::NotFound(format!("sandbox {id:.64} has no turn {number}: {kept}")));
        };
        let snapshot = store.snapshot(record.manifest.clone(), state.into());
        drop(reading);
        let mut absent = snapshot.manifest.layers();
        absent.retain(|&layer| store.ownership.is_shared() && !store.dir.is_whole(layer));
        if !absent.is_empty() && !store.catalog.without_copy(&absent).await?.is_empty() {
            return Err(Error::Unavailable(format!(
                "its node has not uploaded turn {number} of sandbox {id}"
            )));
        }
        Ok((record, snapshot))
    }

    pub async fn remove_turns(&self, owner: &str, id: &str) -> Result<()> {
        self.turns(owner, id).await?;
        let store = &self.services.store;
        store.review(&store.catalog.remove_turns((owner, id), u32::MAX).await?);
        Ok(store.catalog.sync().await?)
    }
}

/// The sandbox and the number, if `reference` is `ID@NUMBER`. No template has an `@` in its name.
pub(super) fn as_turn(reference: &str) -> Result<Option<(&str, u32)>> {
    let Some((id, number)) = reference.split_once('@') else { return Ok(None) };
    let no_turn = |_| Error::Invalid(format!("a turn is ID@NUMBER, not `{reference:.100}`"));
    Ok(Some((id, number.parse().map_err(no_turn)?)))
}
