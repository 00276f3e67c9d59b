//! Changes to a sandbox that leave its state as it is.

use std::sync::Arc;

use coppice_machine::{Instance, guest};
use coppice_model::{Error, Record, Result, State};
use coppice_protocol::api::JsonMap;
use jiff::Timestamp;

use super::Sandbox;
use crate::hooks::check_params;

impl Sandbox {
    pub(super) async fn set_end(&mut self, end_at: Timestamp) -> Result<()> {
        // A paused sandbox has no time limit to change.
        if matches!(self.state, State::Paused(_)) {
            return Err(Error::NotFound(format!("sandbox {} is paused", self.record.id)));
        }
        self.update(|record| record.end_at = end_at).await
    }

    /// Changes what its network policy is made of. A sandbox with no VM gets that at its next start.
    pub(super) async fn change_network(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let before = self.record.clone();
        self.update(change).await?;
        let (record, services) = (self.record.clone(), self.services.clone());
        let Ok(vm) = self.vm() else { return Ok(self.services.store.catalog.sync().await?) };
        let apply = async |vm: &mut dyn Instance, record: &Record, other: &Record| {
            vm.enforce(services.policy(record)?).await?;
            let trust = services.trust(record).await?;
            if trust != services.trust(other).await? {
                guest::set_trust(vm.link(), trust.as_ref()).await?;
            }
            let is_member = record.networks.len() + other.networks.len() > 0;
            if is_member { guest::set_addresses(vm.link(), &record.networks).await } else { Ok(()) }
        };
        let Err(error) = apply(vm, &record, &before).await else { return Ok(()) };
        let _ = apply(vm, &before, &record).await;
        self.update(|record| record.clone_from(&before)).await.and(Err(error))
    }

    /// The name is also one by which the members of its networks find it.
    pub(super) async fn rename(&mut self, name: String) -> Result<()> {
        let rename = |record: &mut Record| {
            if let Some(container) = &mut record.container {
                Arc::make_mut(&mut container.config).name = Some(name);
            }
        };
        self.change_network(rename).await
    }

    /// A null removes its key, and any other value takes the key's place.
    pub(super) async fn patch_params(&mut self, patch: JsonMap) -> Result<()> {
        let mut params = self.record.extension_params.clone().unwrap_or_default();
        params.extend(patch.clone());
        params.retain(|key, _| patch.get(key).is_none_or(|value| !value.is_null()));
        let mut params = Some(check_params(params)?);
        if let Some(hooks) = &self.services.hooks {
            let asked = Record { extension_params: params.clone(), ..Record::clone(&self.record) };
            params = hooks.patch_params(&asked, &patch).await?.or(params);
        }
        self.update(|record| record.extension_params = params).await?;
        Ok(self.services.store.catalog.sync().await?)
    }

    pub(super) async fn set_retention(&mut self, seconds: Option<u64>) -> Result<()> {
        self.update(|record| record.policy.retention_seconds = seconds).await?;
        Ok(self.services.store.catalog.sync().await?)
    }
}
