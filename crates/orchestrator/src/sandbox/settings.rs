//! Changes to a sandbox that leave its state as it is.

use coppice_model::{Egress, Error, Result, State};
use jiff::Timestamp;

use super::Sandbox;

impl Sandbox {
    pub(super) async fn set_end(&mut self, end_at: Timestamp) -> Result<()> {
        // A paused sandbox has no time limit to change.
        if matches!(self.state, State::Paused(_)) {
            return Err(Error::NotFound(format!("sandbox {} is paused", self.record.id)));
        }
        self.update(|record| record.end_at = end_at).await
    }

    /// A paused sandbox gets it when it resumes.
    pub(super) async fn set_egress(&mut self, egress: Egress) -> Result<()> {
        let (policy, before) = (egress.policy()?, self.record.egress.clone());
        self.update(|record| record.egress = egress).await?;
        let Ok(vm) = self.vm() else { return Ok(self.services.store.catalog.sync().await?) };
        if let Err(error) = vm.enforce(policy).await {
            return self.update(|record| record.egress = before).await.and(Err(error));
        }
        Ok(())
    }

    pub(super) async fn set_retention(&mut self, seconds: Option<u64>) -> Result<()> {
        self.update(|record| record.policy.retention_seconds = seconds).await?;
        Ok(self.services.store.catalog.sync().await?)
    }
}
