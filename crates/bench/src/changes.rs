//! What 100 changed files cost to list and to carry, in an image of 100,000.

use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_model::labels::CARRY;
use coppice_protocol::api::Sandbox;
use coppice_protocol::records::ChangesQuery;

use crate::Run;
use crate::create::DEMAND;
use crate::report::{Stages, columns};
use crate::storage::Registry;
use crate::subject::labelled;

/// Longer than a helper VM waits for more work.
const UNTIL_NO_HELPER: Duration = Duration::from_secs(21);
/// Each of 100 packages has one file changed in place, which leaves no trace in any folder.
const CHANGE: &str = "for n in {0..99}; do echo $n >>/opt/task/$n/$((n % 40))/$((n % 25)); done";

/// 100 packages of 40 folders of 25 files.
fn layer() -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for number in 0..100_000 {
        let mut header = tar::Header::new_gnu();
        // One file in a hundred has content, so that the layer fits a small host's memory.
        let data = if number % 100 == 0 { &b"data\n"[..] } else { b"" };
        header.set_size(data.len() as u64);
        header.set_mode(0o666);
        header.set_uid(0);
        header.set_gid(0);
        let path = format!("opt/task/{}/{}/{}", number / 1000, number / 25 % 40, number % 25);
        tar.append_data(&mut header, path, data)?;
    }
    Ok(tar.into_inner()?)
}

impl Run<'_> {
    pub(crate) async fn changes(&mut self, has_pools: bool) -> Result<()> {
        let registry = Registry::start(self).await?;
        let new = registry.converted_with(layer()?).await?;
        let _server = registry.into_server();
        if has_pools {
            self.make_demand(&new, DEMAND).await?;
        }
        let (mut rows, mut stages) = (Vec::new(), Stages::default());
        let list = async |id: &str| {
            let found = self.coppice.client.changes(id, &ChangesQuery::default()).await?;
            ensure!(found.iter().filter(|it| it.path.starts_with("/opt/task")).count() == 100);
            Ok(())
        };
        let mut previous = None::<Sandbox>;
        // The first round warms the host's cache, and is not counted.
        for _ in 0..=self.options.rounds.min(5) {
            let mut others = Stages::default();
            tokio::time::sleep(UNTIL_NO_HELPER).await;
            self.served.await_pools().await?;
            let (create, policy) =
                self.staged(&mut others, self.coppice.create_as(new.clone())).await?;
            self.coppice.run(&policy, CHANGE).await?;
            self.served.await_pools().await?;
            let (first, ()) = self.staged(&mut stages, list(&policy.sandbox_id)).await?;
            // Another sandbox, with other content and its own files to write out.
            let other = previous.replace(policy.clone()).unwrap_or(policy.clone());
            self.coppice.run(&other, CHANGE).await?;
            let (next, ()) = self.staged(&mut others, list(&other.sandbox_id)).await?;
            let grader = labelled(new.clone(), CARRY, &format!("{}:/opt/task", policy.sandbox_id));
            let (carry, grader) = self.staged(&mut others, self.coppice.create_as(grader)).await?;
            self.coppice.kill(&grader).await?;
            rows.push([first, next, carry, create]);
        }
        let [first, next, carry, create] = columns(&rows[1..]);
        let names = match has_pools {
            true => ["changes, pool warm", "the next, pool warm", "create with a carry, pool warm"],
            false => ["changes, with a new helper", "the next changes", "create with a carry"],
        };
        self.report
            .add(names[0], "ms", &first)
            .staged(&stages)
            .against("a create", &create)
            .within(2.0);
        self.report.add(names[1], "ms", &next).against("a create", &create).within(2.0);
        self.report.add(names[2], "ms", &carry).against("a create", &create);
        self.coppice.tidy().await
    }
}
