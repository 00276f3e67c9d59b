//! A lock on a name, for a node and its cluster. The shared part lapses with its holder's lease.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use super::Member;
use crate::error::{Error, Result};
use crate::ids;

const POLL: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(250)];

pub(crate) struct Exclusive {
    local: Option<OwnedSemaphorePermit>,
    shared: Option<Shared>,
}

struct Shared {
    member: Arc<Member>,
    name: String,
    token: String,
}

impl Exclusive {
    pub(crate) async fn take(
        local: OwnedSemaphorePermit,
        member: Option<&Arc<Member>>,
        name: String,
    ) -> Result<Self> {
        let shared = member.map(|member| Shared { member: member.clone(), name, token: ids::id() });
        // Made first, so that a caller who gives up leaves nothing locked.
        let (this, mut pause) = (Self { local: Some(local), shared }, POLL[0]);
        if let Some(Shared { member, name, token }) = &this.shared {
            while !member.catalog.try_lock(name, token, member.lease.seconds).await? {
                tokio::time::sleep(pause).await;
                pause = (2 * pause).min(POLL[1]);
            }
            member.locks.lock().insert(token.clone());
        }
        Ok(this)
    }

    /// Fails if another has had it meanwhile. Otherwise it holds for a whole lease more.
    pub(crate) async fn check(&self) -> Result<()> {
        let Some(Shared { member, token, .. }) = &self.shared else { return Ok(()) };
        let tokens = std::slice::from_ref(token);
        let is_held = member.catalog.renew_locks(tokens, member.lease.seconds).await?;
        is_held
            .then_some(())
            .ok_or_else(|| Error::Unavailable("this node was cut off meanwhile".into()))
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        let Some(Shared { member, name, token }) = self.shared.take() else { return };
        member.locks.lock().remove(&token);
        // The next one here waits its turn, and need not poll.
        let local = self.local.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { drop((member.catalog.unlock(&name, &token).await, local)) });
        }
    }
}
