//! A VM that is restored and has run a shell, and stands still until a sandbox takes it.

use std::sync::Arc;
use std::time::Duration;

use coppice_layers::LayerId;
use coppice_net::Policy;
use coppice_protocol::control::Init;

use super::shelves::Item;
use crate::error::{Context, Result};
use crate::exec::Shell;
use crate::instance::Instance;
use crate::link::Link;
use crate::node::Node;
use crate::parts::Mode;
use crate::record::Egress;
use crate::store::Snapshot;
use crate::{guest, ids};

/// An emulator translates code when it first runs, and a VMM maps pages when they are first
/// touched. The first round takes other paths than all later ones, so there are two.
const ROUNDS: usize = 2;
const LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Warm {
    /// Of the sandbox that it will be, since its VMM and its disk are named after that.
    pub(crate) id: String,
    instance: Instance,
}

impl Item for Warm {
    const NAME: &str = "warm VM";
    type Order = Arc<Snapshot>;
    type Kind = Vec<LayerId>;

    fn kind(snapshot: &Arc<Snapshot>) -> Vec<LayerId> {
        snapshot.manifest.layers()
    }

    async fn make(node: &Node, snapshot: &Arc<Snapshot>) -> Result<Self> {
        let id = ids::id();
        let identity = guest::identity(&id, &ids::token(), &snapshot.manifest);
        // It runs before its policy is known.
        let closed = Egress { internet: Some(false), ..Egress::default() }.policy()?;
        let open = node.admit().await?;
        let network = node.namespace(closed);
        let mut instance =
            Instance::start(node, snapshot, Mode::Warm, identity.clone(), network).await?;
        drop(open);
        let mut steps = node.steps("warm");
        let exercise = async {
            tokio::time::timeout(LIMIT, exercise(&mut instance, identity))
                .await
                .step("warm a VM")?
        };
        match node.until_closing(exercise).await {
            Ok(()) => {
                steps.lap("shell");
                Ok(Self { id, instance })
            }
            Err(error) => {
                instance.end(node).await;
                Err(error)
            }
        }
    }

    async fn end(self, node: &Node) {
        self.instance.end(node).await;
    }
}

impl Warm {
    /// Lets it run under `policy`, and returns once envd has taken `identity`.
    pub(crate) async fn hand_over(
        self,
        node: &Node,
        policy: Policy,
        identity: Init,
    ) -> Result<Instance> {
        let (Self { mut instance, .. }, mut steps) = (self, node.steps("handover"));
        instance.network.enforce(policy).await?;
        steps.lap("network");
        instance.vm.resume().await?;
        steps.lap("vm");
        instance.rename(identity).await?;
        steps.lap("envd");
        Ok(instance)
    }
}

async fn exercise(instance: &mut Instance, identity: Init) -> Result<()> {
    instance.vm.give_way(true);
    for _ in 0..ROUNDS {
        instance.rename(identity.clone()).await?;
        // An identity resets all connections, so the sandbox's own link must have none yet.
        let link = Arc::new(Link::new(instance.network.namespace.clone()));
        let shell = Shell { link, token: identity.access_token.clone() };
        shell.warm_up().await.step("run a shell")?;
    }
    instance.vm.pause().await?;
    instance.vm.give_way(false);
    // Most sandboxes ask for this one, and then have nothing to change.
    Ok(instance.network.enforce(Policy::default()).await?)
}
