//! Sends requests as the API would, and tells the model what was asked and what was answered.

use std::time::Duration;

use coppice_library::StartFrom;
use coppice_machine::Body;
use coppice_model::{Error, Lifecycle, OPERATOR, Result, Wanted};
use coppice_orchestrator::{Command, Content as Mounted, Create, Fork, Mount, Resume};
use futures_util::future::LocalBoxFuture;
use hyper::Request;
use tokio::time::{Instant, sleep};

use crate::guest::WRITE_ROUTE;
use crate::model::{Contents, Expected, hasten};
use crate::peers::ask;
use crate::world::{Server, World};

/// A key that may run [`QUOTA`] sandboxes.
pub const LIMITED: &str = "limited";
pub const QUOTA: u32 = 2;
pub const VOLUME: &str = "data";
pub const DAY: u32 = 86_400;
/// The lifetime that a paused sandbox gets from a rollback or a proxied request.
const RESUMED_SECONDS: u32 = 300;

#[derive(Clone, Debug)]
pub enum Call {
    Create {
        owner: &'static str,
        from: Option<String>,
        policy: Lifecycle,
        timeout: u32,
        writes_volume: bool,
    },
    RemoveSnapshot(String),
    Collect,
    On(String, Action),
}

#[derive(Clone, Debug)]
pub enum Action {
    /// Reads the guest's numbers, and writes a new one to this slot.
    Write(usize),
    Pause {
        memory: bool,
    },
    Resume {
        reboot: bool,
    },
    Fork(u32),
    Snapshot {
        memory: bool,
    },
    RollBack(String),
    Kill,
    SetTimeout(u32),
    SetRetention(u32),
    Hibernate,
    Spill,
    /// It leaves its node, for any to take.
    Move,
}

pub struct Client {
    pub world: &'static World,
    /// No other call of this step is for the same sandbox.
    pub is_alone: bool,
    /// No fault has been about for a while.
    pub is_calm: bool,
}

impl Client {
    /// Sends work to the holder of `sandbox`, or to any node. Like a front, it goes on to another
    /// when a node refers it there.
    pub async fn send<T>(
        &self,
        sandbox: Option<&str>,
        work: impl for<'a> Fn(&'a Server) -> LocalBoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let (world, mut pause) = (self.world, Duration::from_millis(50));
        loop {
            let holder = sandbox.filter(|_| world.is_cluster).and_then(|id| {
                world
                    .database
                    .rows::<(Option<String>,)>(&format!(
                        "SELECT node FROM sandboxes WHERE id = '{id}'"
                    ))
                    .pop()?
                    .0
            });
            // A front's directory may be out of date.
            let holder =
                holder.filter(|_| fastrand::u8(..8) > 0).and_then(|it| world.named(&it).server());
            let any = || {
                fastrand::choice(
                    world.hosts.iter().filter_map(|it| it.server()).collect::<Vec<_>>(),
                )
            };
            let server =
                holder.or_else(any).ok_or_else(|| Error::Unavailable("no server is up".into()))?;
            let request = async {
                if let Some((id, cluster)) = sandbox.zip(server.cluster.as_ref()) {
                    match cluster.hold(id, false).await {
                        // What a node that is away has can still be killed.
                        Ok(()) | Err(Error::Unavailable(_)) => {}
                        Err(error) => return Err(error),
                    }
                } else if !server.sandboxes.services.ownership.takes_work() {
                    return Err(server.sandboxes.services.ownership.refusal());
                }
                work(&server).await
            };
            // The API answers a panic in a handler with an error too.
            let request = coppice_supervise::catch("a request", request);
            match ask(&server, request).await.map_err(|it| Error::Unavailable(it.to_string()))? {
                Some(Err(Error::Elsewhere(_))) if pause < Duration::from_secs(10) => {
                    sleep(pause).await
                }
                answer => return answer.ok_or_else(Error::panicked)?,
            }
            pause += pause / 2;
        }
    }

    pub async fn call(&self, call: Call) -> Result<()> {
        let model = &self.world.model;
        match call {
            Call::Create { owner, from, policy, timeout, writes_volume } => {
                let (began, volume) = (Instant::now(), model.lock().volume.clone());
                let saved =
                    from.as_ref().map(|id| model.lock().snapshots.get(id).map(|it| it.1.clone()));
                let create = || Create {
                    from: StartFrom::Template(from.clone().unwrap_or("base".into())),
                    size: Wanted::default(),
                    mounts: Vec::from_iter(writes_volume.then(|| Mount {
                        path: "/mnt".into(),
                        read_only: false,
                        of: Mounted::Volume(VOLUME.into()),
                    })),
                    timeout,
                    metadata: Default::default(),
                    env: Default::default(),
                    policy,
                    egress: Default::default(),
                    ingress: Default::default(),
                    idempotency: None,
                    reboot: false,
                    networks: Vec::new(),
                    container: None,
                    carry: None,
                    defaults: Default::default(),
                };
                let record =
                    self.send(None, |it| Box::pin(it.sandboxes.create(owner, create()))).await?;
                let mut model = model.lock();
                let contents = match saved {
                    Some(Some(contents)) => contents,
                    // Its snapshot was being removed, so nothing is known of it.
                    Some(None) => return Ok(()),
                    None if writes_volume => {
                        volume.union(&model.volume).map(|&it| [0, 0, 0, it]).collect()
                    }
                    None => [[0; 4]].into(),
                };
                let expected = Expected::new(
                    owner,
                    policy,
                    contents,
                    began + Duration::from_secs(timeout.into()),
                );
                model.sandboxes.insert(record.id.clone(), Expected { writes_volume, ..expected });
                Ok(())
            }
            Call::RemoveSnapshot(id) => {
                let owner = model.lock().snapshots.remove(&id).map_or(OPERATOR, |(owner, _)| owner);
                let remove = |it: &Server| (it.sandboxes.library.templates.clone(), id.clone());
                self.send(None, |it| {
                    let (templates, id) = remove(it);
                    Box::pin(async move { templates.remove(owner, &id).await })
                })
                .await
            }
            Call::Collect => {
                self.send(None, |it| Box::pin(it.sandboxes.library.collect(None))).await.map(drop)
            }
            Call::On(id, action) => {
                let Some(before) = self.announce(&id, &action) else { return Ok(()) };
                self.act(&id, before, action).await
            }
        }
    }

    /// Notes all that a request may do even if it fails. Returns what was expected before.
    fn announce(&self, id: &str, action: &Action) -> Option<Expected> {
        let model = &mut *self.world.model.lock();
        let expected = model.sandboxes.get_mut(id)?;
        let before = expected.clone();
        match action {
            Action::Write(_) if expected.policy.auto_resume => {
                hasten(&mut expected.times_out_at, RESUMED_SECONDS)
            }
            Action::Resume { .. } => hasten(&mut expected.times_out_at, DAY),
            Action::RollBack(snapshot) => {
                expected.doubtful.extend(&model.snapshots.get(snapshot)?.1);
                hasten(&mut expected.times_out_at, RESUMED_SECONDS);
            }
            // A write that is under way may land after the flush, and so miss the disk.
            Action::Pause { .. } if !self.is_alone => expected.doubtful.extend(&before.contents),
            Action::Kill => hasten(&mut expected.may_end_at, 0),
            Action::SetTimeout(seconds) if !expected.is_paused => {
                hasten(&mut expected.times_out_at, *seconds)
            }
            // It counts from the pause, which may be long past.
            Action::SetRetention(_) => hasten(&mut expected.may_end_at, 0),
            _ => {}
        }
        expected.is_paused &= expected.times_out_at.is_none();
        Some(before)
    }

    async fn act(&self, id: &str, before: Expected, action: Action) -> Result<()> {
        let (world, owner, began) = (self.world, before.owner, Instant::now());
        let targets = match &action {
            Action::RollBack(snapshot) => world.model.lock().snapshots[snapshot].1.clone(),
            _ => Contents::new(),
        };
        let made = self
            .send(Some(id), |server| {
                Box::pin(perform(server, owner, id.to_owned(), action.clone()))
            })
            .await?;
        let model = &mut *world.model.lock();
        if self.is_calm && self.is_alone && matches!(action, Action::Pause { .. } | Action::Kill) {
            model.note_volume_saved(world, id);
        }
        let contents = model.contents_since(world, id, &before);
        match action {
            Action::Pause { .. } if self.is_alone => model.note_pause(world, id),
            Action::RollBack(_) if self.is_alone => {
                model.sandboxes.get_mut(id).into_iter().for_each(|it| it.settle(targets.clone()))
            }
            Action::Kill => drop((model.sandboxes.remove(id), model.killed.insert(id.to_owned()))),
            Action::Snapshot { .. } if !contents.is_empty() && model.sandboxes.contains_key(id) => {
                model.snapshots.extend(made.into_iter().map(|id| (id, (owner, contents.clone()))));
            }
            Action::Fork(_) if model.sandboxes.contains_key(id) => {
                let mut child = Expected::new(
                    owner,
                    before.policy,
                    contents,
                    began + Duration::from_secs(DAY.into()),
                );
                // A child has its parent's retention.
                child.may_end_at = model.sandboxes[id].may_end_at;
                model.sandboxes.extend(made.into_iter().map(|id| (id, child.clone())));
            }
            _ => {}
        }
        Ok(())
    }
}

/// Returns the IDs of what it made.
async fn perform(server: &Server, owner: &str, id: String, action: Action) -> Result<Vec<String>> {
    let (sandboxes, id) = (&server.sandboxes, &*id);
    match action {
        Action::Fork(count) => {
            let children =
                sandboxes.fork(owner, id, Fork { count, timeout: DAY, ..Fork::default() }).await?;
            return Ok(children.into_iter().flatten().map(|child| child.id.clone()).collect());
        }
        Action::Snapshot { memory } => {
            return Ok(vec![sandboxes.snapshot(owner, id, None, memory).await?.key.id]);
        }
        Action::Write(slot) => {
            let visit = sandboxes.reach(&sandboxes.status(id)?).await?;
            let visit = visit.ok_or_else(|| Error::Conflict("it is paused".into()))?;
            let request =
                Request::post(format!("{WRITE_ROUTE}{slot}")).body(Body::default()).unwrap();
            // A guest that is frozen for its node's lease does not answer.
            let answer =
                tokio::time::timeout(Duration::from_secs(30), visit.send(1, request)).await;
            let answer =
                answer.map_err(|_| Error::Unavailable("its guest does not answer".into()))?;
            answer.map_err(|error| Error::Conflict(error.to_string()))?;
        }
        Action::Pause { memory } => sandboxes.pause(owner, id, memory, false).await?,
        Action::Resume { reboot } => drop(
            sandboxes
                .connect(owner, id, Resume { timeout: DAY, reboot, ..Resume::default() })
                .await?,
        ),
        Action::RollBack(snapshot) => drop(sandboxes.rollback(owner, id, &snapshot, false).await?),
        Action::Kill => sandboxes.kill(owner, id).await?,
        Action::SetTimeout(seconds) => {
            sandboxes.command(owner, id, Command::SetTimeout(seconds)).await?
        }
        Action::SetRetention(seconds) => {
            sandboxes.command(owner, id, Command::SetRetention(Some(seconds.into()))).await?
        }
        Action::Hibernate => {
            sandboxes.hibernate(&*sandboxes.info(owner, id)?, Duration::ZERO).await.map(drop)?
        }
        Action::Spill => sandboxes.command(owner, id, Command::Spill).await?,
        Action::Move => sandboxes.hand_over(&*sandboxes.info(owner, id)?, false).await.map(drop)?,
    }
    Ok(Vec::new())
}
