//! Makes warm VMs, and hands them over.

use std::sync::Arc;
use std::time::Duration;

use coppice_layers::LayerId;
use coppice_model::{Context, Egress, Error, Result, ids};
use coppice_net::Policy;
use coppice_protocol::control::{Init, REST_ROUTE, Trust};
use coppice_store::Snapshot;
use coppice_tasks::Tasks;
use tokio::time::timeout;

use super::stock::Item;
use crate::exec::{Command, Shell};
use crate::guest;
use crate::hypervisor::{Source, Warm, WarmSpec};
use crate::instance::{Instance, Mode};
use crate::launcher::Launcher;
use crate::link::Link;
use crate::microvm::MicroVm;

/// An emulator translates code when it first runs, and a VMM maps pages when they are first
/// touched. The first round takes other paths than all later ones, so there are two.
const ROUNDS: usize = 2;
const LIMIT: Duration = Duration::from_secs(60);

impl Item for Warm {
    const NAME: &str = "warm VM";
    type Spec = WarmSpec;
    type Kind = (Vec<LayerId>, Option<Trust>);

    fn kind(spec: &WarmSpec) -> Self::Kind {
        (spec.snapshot.manifest.layers(), spec.gateway.as_ref().map(|(trust, _)| trust.clone()))
    }

    async fn make(
        launcher: &Arc<Launcher>,
        WarmSpec { snapshot, source, gateway }: &WarmSpec,
    ) -> Result<Self> {
        let id = ids::id();
        let mut identity = snapshot.manifest.identity(&id, &ids::token());
        identity.stays_generic = *source == Source::GenericGuest;
        let (trust, likely) = gateway.clone().unzip();
        identity.trust = trust;
        let network = Box::pin(async {
            let mut network = launcher.network()?.take().await?;
            // It runs before its policy is known.
            let offline = Egress { internet: Some(false), ..Egress::default() };
            network.enforce(offline.policy()?).await?;
            Ok(network.into())
        });
        let pass = launcher.capacity.pass()?;
        let mut vm =
            MicroVm::start(launcher, snapshot, Mode::Warm, identity.clone(), network).await?;
        drop(pass);

        let mut steps = launcher.tasks.steps("warm");
        let exercise = async {
            timeout(LIMIT, exercise(&mut vm, identity, *source)).await.step("warm a VM")??;
            // Most sandboxes ask for this one, and then have nothing to change.
            Ok(vm.network.enforce(likely.unwrap_or_default()).await?)
        };
        let exercised = launcher.tasks.until_closing(exercise).await;
        let warm = Self { id, vm };
        if let Err(error) = exercised {
            warm.end().await;
            return Err(error);
        }
        steps.lap("shell");
        Ok(warm)
    }

    async fn end(self) {
        Box::new(self.vm).end().await;
    }
}

impl Warm {
    /// Whether it is a generic guest, which has yet to get the root disk of `snapshot`.
    pub(crate) fn lacks_disk_of(&self, snapshot: &Snapshot) -> bool {
        self.vm.manifest().disk.layers != snapshot.manifest.disk.layers
    }

    /// Lets it run under `policy`, and returns once envd has taken `identity`.
    pub(crate) async fn hand_over(
        self,
        tasks: &Tasks,
        policy: Policy,
        identity: Init,
    ) -> Result<MicroVm> {
        let (Self { mut vm, .. }, mut steps) = (self, tasks.steps("handover"));
        vm.network.enforce(policy).await?;
        steps.lap("network");
        vm.vm.resume().await?;
        steps.lap("vm");
        vm.rename(identity).await?;
        steps.lap("envd");
        Ok(vm)
    }
}

async fn exercise(vm: &mut MicroVm, identity: Init, source: Source) -> Result<()> {
    if source == Source::Sandbox
        && !guest::order(vm.link(), REST_ROUTE, Vec::new(), LIMIT).await.step("ask the guest")?
    {
        return Err(Error::Conflict("its snapshot has processes".into()));
    }
    vm.vm.set_low_priority(true);
    for _ in 0..ROUNDS {
        vm.rename(identity.clone()).await?;

        // An identity resets all connections, so the sandbox's own link must have none yet.
        let link = Arc::new(Link::new(vm.network.namespace.clone()));
        let shell = Shell { link, token: identity.access_token.clone() };
        let run = async |command| shell.output(command).await.map(drop);
        let ran = match source {
            Source::Template => shell.warm_up().await,
            Source::GenericGuest => run(Command::script("env true", &[])).await,
            Source::Sandbox => {
                let argv = ["/bin/bash", "-c", ":"].map(Into::into).into();
                run(Command { argv, ..Command::default() }).await
            }
        };
        ran.step("run a shell")?;
    }

    vm.vm.pause().await?;
    vm.vm.set_low_priority(false);
    Ok(())
}
