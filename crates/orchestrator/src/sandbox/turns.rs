//! Captures a sandbox after each of its commands.
//!
//! The proxy tells where commands begin and end, so a guest has no say in how they are counted.

use coppice_catalog::TurnRow;
use coppice_machine::{Flush, Keep, guest};
use coppice_model::{OpenTurn, Record, Result, clock};
use coppice_protocol::error_chain;
use coppice_protocol::records::Event;

use super::Sandbox;

/// Of one sandbox. Older ones are removed.
const MAX_TURNS: u32 = 1000;

impl Sandbox {
    /// A command that still runs, as one in the background does, has its turn captured first.
    pub(super) async fn begin_turn(&mut self) -> Result<u32> {
        let latest = self.record.turn.map_or(0, |turn| turn.number);
        self.end_turn(latest).await?;
        let number = latest.saturating_add(1);
        self.update(|record| record.turn = Some(OpenTurn { number, awaits_capture: true })).await?;
        Ok(number)
    }

    /// An episode goes on without a turn that cannot be captured, and its record says so.
    pub(super) async fn end_turn(&mut self, number: u32) -> Result<()> {
        let is_due = |turn: OpenTurn| turn.number == number && turn.awaits_capture;
        if !self.record.turn.is_some_and(is_due) || self.record.is_paused() {
            return Ok(());
        }
        std::sync::Arc::make_mut(&mut self.record).turn =
            Some(OpenTurn { number, awaits_capture: false });
        if let Err(error) = Box::pin(self.capture_turn(number)).await {
            let detail = error_chain(&error);
            tracing::warn!(sandbox = self.record.id, error = detail, "cannot capture a turn");
            self.services
                .history
                .note(&self.record.id, Event::TurnSkipped { turn: number, detail });
        }
        Ok(())
    }

    async fn capture_turn(&mut self, number: u32) -> Result<()> {
        let (store, at, mut steps) =
            (self.services.store.clone(), clock::now(), self.services.tasks.steps("turn"));
        self.services.capacity.ensure_disk_room()?;
        self.wake().await?;
        guest::prepare_clone(self.vm()?.link()).await;
        steps.lap("prepare");
        let before = self.record.manifest.layers();
        let snapshot = self.capture(Keep::Everything, Flush::Try, false).await?;
        steps.lap("capture");
        let (manifest, layers) = (snapshot.manifest.clone(), snapshot.manifest.layers());
        let added = layers.iter().filter(|layer| !before.contains(layer));
        let bytes: u64 = added.flat_map(|&layer| store.dir.stored_bytes(layer)).sum();
        let bytes = bytes + snapshot.state.len() as u64;
        store.sync(layers).await?;
        steps.lap("data");
        let record = Record { manifest, checkpoint: None, ..Record::clone(&self.record) };
        let (key, seconds) =
            ((&*record.owner, &*record.id), record.policy.turn_seconds.unwrap_or(0));
        let row = TurnRow { number, at: at.as_microsecond(), bytes, expires_at: None };
        store
            .catalog
            .put_turn(key, (&row, seconds), &record.layers(), &record, &snapshot.state)
            .await?;
        if number > MAX_TURNS {
            store.review(&store.catalog.remove_turns(key, number - MAX_TURNS).await?);
        }
        steps.lap("record");
        if record.policy.checkpoints_turns {
            self.checkpoints.upload(&store, (at, Some(number), snapshot));
        }
        Ok(())
    }
}
