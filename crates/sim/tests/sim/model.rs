//! What clients have been told, and so what must hold. It knows nothing of how the node works.
//!
//! A request that fails may have been carried out all the same, so the model keeps every outcome
//! that is still possible, and narrows them when a guest shows which it was.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coppice_model::Lifecycle;
use tokio::time::Instant;

use crate::guest::{Content, VOLUME_SLOT};
use crate::world::World;

pub type Contents = BTreeSet<Content>;

#[derive(Default)]
pub struct Model {
    /// Those whose create was acknowledged, by ID, until they are seen to have ended.
    pub sandboxes: BTreeMap<String, Expected>,
    /// Those whose kill was acknowledged.
    pub killed: BTreeSet<String>,
    /// The owner and the possible contents of each acknowledged snapshot, by ID.
    pub snapshots: BTreeMap<String, (&'static str, Contents)>,
    /// The numbers that the volume may hold.
    pub volume: BTreeSet<u64>,
    /// For each sandbox since its last acknowledged pause: the hosts that have run it, from when,
    /// and whether one of its VMs was killed.
    exposure: BTreeMap<String, (BTreeMap<usize, Instant>, bool)>,
    writes: u64,
}

#[derive(Clone)]
pub struct Expected {
    pub owner: &'static str,
    pub policy: Lifecycle,
    pub writes_volume: bool,
    /// Its guest has one of these.
    pub contents: Contents,
    /// What rollbacks whose outcome is unknown would give it.
    pub doubtful: Contents,
    /// All that it has had since it was last paused or rolled back. A failover may go back to any.
    pub trail: Contents,
    /// From when it may end for its time limit, and for a kill or its retention.
    pub times_out_at: Option<Instant>,
    pub may_end_at: Option<Instant>,
    /// Its pause was acknowledged, and nothing has been asked since that could resume it.
    pub is_paused: bool,
}

/// Brings a deadline forward to `seconds` from now.
pub fn hasten(deadline: &mut Option<Instant>, seconds: u32) {
    let at = Instant::now() + Duration::from_secs(seconds.into());
    *deadline = Some(deadline.map_or(at, |known| known.min(at)));
}

impl Expected {
    pub fn new(
        owner: &'static str,
        policy: Lifecycle,
        contents: Contents,
        times_out_at: Instant,
    ) -> Self {
        let (doubtful, trail, times_out_at) =
            (Contents::new(), contents.clone(), Some(times_out_at));
        Self {
            owner,
            policy,
            writes_volume: false,
            contents,
            doubtful,
            trail,
            times_out_at,
            may_end_at: None,
            is_paused: false,
        }
    }

    /// After a rollback or a pause that was acknowledged, nothing earlier may come back.
    pub fn settle(&mut self, contents: Contents) {
        (self.doubtful, self.trail, self.contents) = (Contents::new(), contents.clone(), contents);
    }
}

impl Model {
    pub fn note_vm(&mut self, sandbox: &str, host: usize) {
        assert!(!self.killed.contains(sandbox), "sandbox {sandbox} starts after its kill");
        self.exposure
            .entry(sandbox.to_owned())
            .or_default()
            .0
            .entry(host)
            .or_insert_with(Instant::now);
    }

    pub fn note_crash(&mut self, sandbox: &str) {
        self.exposure.entry(sandbox.to_owned()).or_default().1 = true;
    }

    /// Whether a fault may have cost it its VM. On a single node the death of the server does not.
    pub fn is_exposed(&self, world: &World, sandbox: &str) -> bool {
        let Some((hosts, has_crashed)) = self.exposure.get(sandbox) else { return false };
        let was_away = |(&host, &since): (&usize, &Instant)| world.hosts[host].was_troubled(since);
        *has_crashed || world.is_cluster && hosts.iter().any(was_away)
    }

    /// All that its guest may have now.
    pub fn contents(&self, world: &World, sandbox: &str) -> Contents {
        let Some(expected) = self.sandboxes.get(sandbox) else { return Contents::new() };
        let may_go_back =
            expected.policy.checkpoint_seconds.is_some() && self.is_exposed(world, sandbox);
        (if may_go_back { &expected.trail } else { &expected.contents }) | &expected.doubtful
    }

    /// The same, with all that it has had since its trail was `before`.
    pub fn contents_since(&self, world: &World, sandbox: &str, before: &Expected) -> Contents {
        let trail =
            self.sandboxes.get(sandbox).map_or(Contents::new(), |it| &it.trail - &before.trail);
        &(&self.contents(world, sandbox) | &trail) | &(&before.contents | &before.doubtful)
    }

    pub fn note_pause(&mut self, world: &World, sandbox: &str) {
        let contents = self.contents(world, sandbox);
        let Some(expected) = self.sandboxes.get_mut(sandbox) else { return };
        expected.settle(contents);
        (expected.is_paused, expected.times_out_at) = (true, None);
        self.exposure.remove(sandbox);
    }

    /// A writer's pause or kill has saved the volume.
    pub fn note_volume_saved(&mut self, world: &World, sandbox: &str) {
        if self.sandboxes.get(sandbox).is_some_and(|it| it.writes_volume)
            && !self.is_exposed(world, sandbox)
        {
            self.volume = self.contents(world, sandbox).iter().map(|it| it[VOLUME_SLOT]).collect();
        }
    }

    pub fn may_have_ended(&self, world: &World, sandbox: &str) -> bool {
        let Expected { policy, times_out_at, may_end_at, .. } = self.sandboxes[sandbox];
        let deadlines = [times_out_at.filter(|_| !policy.auto_pause), may_end_at];
        self.is_exposed(world, sandbox)
            || deadlines.into_iter().flatten().any(|at| at <= Instant::now())
    }

    /// Checks what a guest has, and gives it a new number to write to `slot`.
    pub fn write(
        &mut self,
        world: &World,
        sandbox: &str,
        mut content: Content,
        slot: usize,
    ) -> u64 {
        self.writes += 1;
        let possible = self.contents(world, sandbox);
        if let Some(expected) = self.sandboxes.get_mut(sandbox) {
            assert!(
                possible.contains(&content),
                "sandbox {sandbox} has {content:?}, and not one of {possible:?}"
            );
            expected.trail.insert(content);
            content[slot] = self.writes;
            expected.trail.insert(content);
            expected.contents = [content].into();
            self.volume
                .extend((expected.writes_volume && slot == VOLUME_SLOT).then_some(self.writes));
        }
        self.writes
    }
}
