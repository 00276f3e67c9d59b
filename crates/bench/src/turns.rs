//! What it costs an episode to keep its turns. The model is simulated by a delay.

use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_model::labels::TURNS;
use coppice_protocol::api::NewSandbox;
use coppice_protocol::templates::BASE;

use crate::Run;
use crate::report::{Stages, columns};
use crate::subject::{from_template, labelled};

const COMMANDS: u32 = 10;
const MODEL_DELAY: Duration = Duration::from_secs(2);

impl Run<'_> {
    pub(crate) async fn turns(&mut self) -> Result<()> {
        let (mut rows, mut sizes, mut stages) = (Vec::new(), Vec::new(), Stages::default());
        for _ in 0..self.options.rounds.min(3) {
            let (plain, _) = self
                .staged(&mut Stages::default(), self.think_and_act(from_template(BASE)))
                .await?;
            let episode = self.think_and_act(labelled(from_template(BASE), TURNS, "on"));
            let (kept, id) = self.staged(&mut stages, episode).await?;
            let turns = self.coppice.client.turns(&id).await?;
            ensure!(turns.len() == COMMANDS as usize, "a turn was not captured");
            sizes.extend(turns.iter().map(|it| it.stored_bytes as f64 / f64::from(1 << 20)));
            self.coppice.client.remove_turns(&id).await?;
            rows.push([kept, plain]);
        }
        let [kept, plain] = columns(&rows);
        let measure = self.report.add("an episode that keeps its turns", "ms", &kept);
        measure.staged(&stages).against("one that does not", &plain).within(1.05);
        self.report.add("stored for a turn", "MiB", &sizes).at_most(4.0);
        Ok(())
    }

    /// From the create to the kill. Returns the sandbox's ID.
    async fn think_and_act(&self, new: NewSandbox) -> Result<String> {
        let sandbox = self.coppice.create_as(new).await?;
        for turn in 0..COMMANDS {
            self.coppice.run(&sandbox, &format!("echo {turn} >> answer")).await?;
            tokio::time::sleep(MODEL_DELAY).await;
        }
        self.coppice.kill(&sandbox).await.map(|()| sandbox.sandbox_id)
    }
}
