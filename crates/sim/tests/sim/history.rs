//! One history: steps of a few calls at once, some with a fault among them, and the checks.

use std::sync::Arc;
use std::time::Duration;

use coppice_catalog::KeyRow;
use coppice_library::Made;
use coppice_model::{Chain, Error, Lifecycle, Manifest, Memory, OPERATOR, Reference};
use coppice_protocol::cluster::Drain;
use coppice_protocol::error_chain;
use coppice_vmm::Machine;
use futures_util::future::join_all;
use object_store::ObjectStoreExt;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::catalog::{Database, at_once};
use crate::client::{Action, Call, Client, DAY, LIMITED, QUOTA, VOLUME};
use crate::determinism;
use crate::machine::{DEVICE_BYTES, write_layer};
use crate::peers::ask;
use crate::world::{Connection, Fault, Host, INJECTED, LEASE, World, runtime};

const STEPS: u32 = 20;
/// No step may take longer, in simulated time.
const PATIENCE: Duration = Duration::from_secs(900);
/// In real seconds, for a deadlock that no simulated clock would end.
const WATCHDOG: u32 = 120;

#[derive(Clone, Debug)]
enum Trouble {
    AtStep(Fault, u32),
    KillServer(usize),
    /// The server stops as it should, perhaps after a drain, and starts again.
    Restart {
        host: usize,
        drains: bool,
    },
    /// The server and all its VMs end.
    Reboot(usize),
    KillVmOf(String),
    Connect(usize, Connection),
    RepositoryDown,
    /// Everything is mended.
    Heal,
    Wait(u64),
}

pub fn run(seed: u64, is_quiet: bool) {
    let runtime = determinism::runtime(seed);
    let root = std::path::Path::new("/dev/shm").join(format!("coppice-sim-{}", std::process::id()));
    // An earlier history with this process ID may have been ended by a signal.
    let _ = std::fs::remove_dir_all(&root);
    std::fs::create_dir(&root).unwrap();
    let folder = root.clone();
    std::panic::set_hook(Box::new(move |panic| {
        if panic.payload_as_str() != Some(INJECTED) {
            eprintln!("{panic}");
            let _ = std::fs::remove_dir_all(&folder);
            std::process::exit(1);
        }
    }));
    // SAFETY: it only sets a timer, whose signal ends the process.
    unsafe { libc::alarm(WATCHDOG) };
    if !is_quiet {
        tracing_subscriber::fmt().with_target(false).with_ansi(false).init();
    }
    runtime.block_on(async {
        let nodes = [1, 1, 1, 2, 2, 3][fastrand::usize(..6)];
        let world = Box::leak(Box::new(World {
            is_cluster: nodes > 1,
            database: Database::open(&root.join("catalog.db"), nodes > 1),
            objects: (nodes > 1 || fastrand::bool()).then(Arc::default),
            hosts: (0..nodes).map(Host::new).collect(),
            model: Default::default(),
            armed: Default::default(),
            runtime: tokio::runtime::Handle::current(),
            root: root.clone(),
        }));
        History { world, troubled_at: None, is_repository_down: false }.play().await;
        tracing::info!("PASSED");
        std::fs::remove_dir_all(&root).unwrap();
        // Dead servers' tasks are still about, and need not be dropped.
        std::process::exit(0);
    })
}

struct History {
    world: &'static World,
    /// When the last step with a fault ended.
    troubled_at: Option<Instant>,
    is_repository_down: bool,
}

fn one_in(count: u8) -> bool {
    fastrand::u8(..count) == 0
}

impl History {
    async fn play(mut self) {
        self.set_up().await;
        for _ in 0..STEPS {
            let mut calls: Vec<_> =
                (0..[1, 1, 2, 3][fastrand::usize(..4)]).map(|_| self.choose_call()).collect();
            calls.extend(one_in(4).then_some(Call::Collect));
            let changed = calls.iter().find_map(|call| match call {
                Call::On(id, Action::RollBack(_) | Action::Resume { .. }) => Some(id.clone()),
                _ => None,
            });
            self.step(calls, self.choose_trouble()).await;
            // What a sandbox would fail over to matters most just after it has got a new VM.
            if let Some(id) = changed.filter(|_| self.world.is_cluster && one_in(2)) {
                self.step(Vec::new(), Some(Trouble::KillVmOf(id))).await;
            }
        }
        self.finish().await;
    }

    /// A template, a volume, and a key with a quota.
    async fn set_up(&self) {
        let world = self.world;
        let key = KeyRow {
            name: LIMITED.into(),
            hash: String::new(),
            max_sandboxes: Some(QUOTA),
            created_at: 0,
        };
        at_once(world.database.catalog.add_key(&key)).unwrap();
        self.heal().await;
        let sandboxes = world.hosts[0].server().unwrap().sandboxes;
        let store = &sandboxes.services.store;
        let zeros =
            || Chain { layers: write_layer(&store.local, [0; 4], [true; 4]).unwrap(), base: 1 };
        let disk = |memory| Manifest {
            machine: Machine::new(1, 128),
            disk: zeros(),
            disk_bytes: DEVICE_BYTES,
            drives: Vec::new(),
            memory,
            defaults: Arc::default(),
            image_digest: None,
            origin: Vec::new(),
        };
        let base = store.snapshot(
            disk(Some(Memory { chain: zeros(), mapped: 1, runtime: runtime() })),
            [0].into(),
        );
        let name = Reference::parse(OPERATOR, "base");
        sandboxes
            .library
            .templates
            .keep(OPERATOR, name, Made::FromSandbox(String::new()), &base)
            .await
            .unwrap();
        let empty = store.snapshot(disk(None), Arc::default());
        let volume = json!({"version": 1, "id": VOLUME, "owner": OPERATOR, "name": VOLUME, "token": "", "manifest": empty.manifest});
        store.publish(empty.manifest.layers()).await.unwrap();
        store
            .catalog
            .put_volume([VOLUME, OPERATOR, VOLUME], &empty.manifest.layers(), &volume)
            .await
            .unwrap();
        world.model.lock().volume.insert(0);
    }

    fn choose_call(&self) -> Call {
        let (model, is_cluster) = (self.world.model.lock(), self.world.is_cluster);
        let snapshot = |owner| {
            let own = model.snapshots.iter().filter(|(_, (of, _))| *of == owner);
            fastrand::choice(own.map(|(id, _)| id.clone()).collect::<Vec<_>>())
        };
        // Few sandboxes, so that calls meet.
        let wants_more =
            fastrand::usize(..12) < 3usize.saturating_sub(model.sandboxes.len()) * 3 + 1;
        let Some((id, expected)) = fastrand::choice(&model.sandboxes).filter(|_| !wants_more)
        else {
            let owner = if one_in(3) { LIMITED } else { OPERATOR };
            let from = snapshot(owner).filter(|_| one_in(2));
            let writes_volume = owner == OPERATOR && from.is_none() && one_in(3);
            let policy = Lifecycle {
                auto_pause: one_in(3),
                auto_pause_disk_only: one_in(4),
                auto_resume: one_in(3),
                retention_seconds: None,
                checkpoint_seconds: (is_cluster && !writes_volume && one_in(2))
                    .then(|| fastrand::u32(3..20)),
                ..Lifecycle::default()
            };
            return Call::Create {
                owner,
                from,
                policy,
                timeout: if one_in(6) { 5 } else { DAY },
                writes_volume,
            };
        };
        let action = match (fastrand::u8(..32), snapshot(expected.owner)) {
            (0..10, _) if expected.is_paused => Action::Resume { reboot: false },
            (0, _) => Action::Resume { reboot: expected.is_paused },
            (1..3, _) => Action::Resume { reboot: false },
            (10..13, _) => Action::Pause { memory: !one_in(4) },
            (13..15, _) => Action::Fork(fastrand::u32(1..=3)),
            (15..18, Some(snapshot)) => Action::RollBack(snapshot),
            (15..20, _) => Action::Snapshot { memory: !one_in(4) },
            (20, _) => Action::Kill,
            (21, _) if one_in(2) => Action::SetTimeout(fastrand::u32(..10)),
            (21, _) => Action::SetRetention(fastrand::u32(..10)),
            (22..24, _) => Action::Hibernate,
            (24, _) => Action::Spill,
            (25..27, _) if is_cluster => Action::Move,
            (27, Some(snapshot)) => return Call::RemoveSnapshot(snapshot),
            (29, _) if expected.is_paused => Action::Resume { reboot: true },
            _ => Action::Write(fastrand::usize(..4)),
        };
        Call::On(id.clone(), action)
    }

    fn is_troubled(&self) -> bool {
        self.is_repository_down || self.world.hosts.iter().any(Host::is_troubled)
    }

    fn choose_trouble(&self) -> Option<Trouble> {
        let host = fastrand::usize(..self.world.hosts.len());
        Some(match fastrand::u8(..40) {
            // On a single node nothing can be tried while its server is down.
            _ if self.world.hosts.iter().all(|it| it.server().is_none()) => Trouble::Heal,
            0..10 if self.is_troubled() => Trouble::Heal,
            10..16 if self.is_troubled() => Trouble::Wait(fastrand::u64(..3 * LEASE.as_secs())),
            16..19 => Trouble::AtStep(Fault::Fail, fastrand::u32(..10)),
            19 => Trouble::AtStep(Fault::Panic, fastrand::u32(..10)),
            20..22 => Trouble::AtStep(Fault::Crash, fastrand::u32(..10)),
            22 => Trouble::KillServer(host),
            23 => Trouble::Restart { host, drains: one_in(2) },
            24 if one_in(2) => Trouble::Reboot(host),
            24 if self.world.objects.is_some() => Trouble::RepositoryDown,
            25 => Trouble::KillVmOf(fastrand::choice(self.world.records().into_keys())?),
            26 => Trouble::Connect(host, Connection::Flaky),
            27 if self.world.is_cluster => Trouble::Connect(host, Connection::Cut),
            28 => Trouble::Wait(fastrand::u64(..LEASE.as_secs())),
            _ => return None,
        })
    }

    async fn step(&mut self, calls: Vec<Call>, trouble: Option<Trouble>) {
        tracing::info!("STEP {calls:?} with {trouble:?}");
        let world = self.world;
        let is_harmless = matches!(trouble, None | Some(Trouble::Wait(_))) && !self.is_troubled();
        // In a cluster the locks and rechecks that a fault leaves last for a lease.
        let aftermath = if world.is_cluster { 2 * LEASE } else { Duration::from_secs(12) };
        let is_calm = is_harmless && self.troubled_at.is_none_or(|at| at.elapsed() > aftermath);
        let quota_used = world.quota_used(&world.records());
        let sandbox =
            |call: &Call| if let Call::On(id, _) = call { Some(id.clone()) } else { None };
        let call = async |call: &Call| {
            let is_alone =
                calls.iter().filter(|other| sandbox(other) == sandbox(call)).count() == 1;
            // A collection matters most when it meets the end of a capture.
            let latest = if matches!(call, Call::Collect) { 120 } else { 40 };
            sleep(Duration::from_millis(fastrand::u64(..latest))).await;
            let result = Client { world, is_alone, is_calm }.call(call.clone()).await;
            tracing::info!(
                "ANSWER to {call:?}: {:?}",
                result.as_ref().map_err(|it| error_chain(it))
            );
            match result {
                Ok(()) | Err(Error::NotFound(_) | Error::Conflict(_)) => {}
                Err(Error::Limited(_)) => {
                    assert!(
                        !is_calm || calls.len() > 1 || quota_used == QUOTA as usize,
                        "{call:?} met the quota early"
                    );
                    let is_running = |id| world.records().get(id).is_some_and(|it| !it.is_paused());
                    let is_start = match call {
                        Call::On(
                            id,
                            Action::Resume { .. } | Action::RollBack(_) | Action::Write(_),
                        ) => !(is_calm && is_alone && is_running(id)),
                        _ => matches!(call, Call::Create { .. }),
                    };
                    assert!(is_start, "{call:?} met the quota");
                }
                Err(error) => assert!(
                    !is_calm,
                    "{call:?} failed with no fault about: {}",
                    error_chain(&error)
                ),
            }
        };
        let all = async {
            tokio::join!(biased; self.cause(trouble.clone()), join_all(calls.iter().map(call)))
        };
        timeout(PATIENCE, all).await.expect("a step is stuck");
        *world.armed.lock() = None;
        match trouble {
            Some(Trouble::RepositoryDown) => self.is_repository_down = true,
            Some(Trouble::Heal) => self.is_repository_down = false,
            _ => {}
        }
        // A failed step has been undone by the time that its request is answered.
        let is_brief =
            matches!(trouble, Some(Trouble::AtStep(Fault::Fail, _))) && !self.is_troubled();
        if !is_harmless && !is_brief {
            self.troubled_at = Some(Instant::now());
        }
        world.check();
    }

    async fn cause(&self, trouble: Option<Trouble>) {
        let (Some(trouble), world) = (trouble, self.world) else { return };
        if !matches!(trouble, Trouble::AtStep(..)) {
            sleep(Duration::from_millis(fastrand::u64(..150))).await;
        }
        let guests =
            |host: usize| world.hosts[host].guests.lock().values().cloned().collect::<Vec<_>>();
        match trouble {
            Trouble::AtStep(fault, steps) => *world.armed.lock() = Some((fault, steps)),
            Trouble::KillServer(host) => world.kill_server(&world.hosts[host]),
            Trouble::Restart { host, drains } => self.restart(&world.hosts[host], drains).await,
            Trouble::Reboot(host) => {
                world.kill_server(&world.hosts[host]);
                for guest in guests(host) {
                    world.model.lock().note_crash(&guest.sandbox);
                    world.hosts[host].remove_guest(&guest);
                }
            }
            Trouble::KillVmOf(id) => {
                for guest in (0..world.hosts.len()).flat_map(guests).filter(|it| it.sandbox == id) {
                    world.model.lock().note_crash(&id);
                    guest.exited.cancel();
                }
            }
            Trouble::Connect(host, connection) => world.hosts[host].connect(connection),
            // As when its folder is not mounted.
            Trouble::RepositoryDown => {
                world.objects.as_ref().unwrap().delete(&"repository.json".into()).await.unwrap()
            }
            Trouble::Heal => self.heal().await,
            Trouble::Wait(seconds) => sleep(Duration::from_secs(seconds)).await,
        }
    }

    async fn restart(&self, host: &'static Host, drains: bool) {
        let Some(server) = host.server() else { return };
        let stop = async {
            match &server.cluster {
                Some(cluster) if drains => {
                    drop(cluster.vacate(Drain { wait: false, grace_seconds: Some(20) }).await)
                }
                None if drains => drop(server.sandboxes.drain().await),
                _ => {}
            }
            server.sandboxes.close().await
        };
        let _ = ask(&server, stop).await;
        self.world.kill_server(host);
        self.world.start_server(host).await;
    }

    async fn heal(&self) {
        let world = self.world;
        if let Some(objects) = &world.objects {
            let marker = json!({"version": 1, "catalog": "simulation"}).to_string();
            objects.put(&"repository.json".into(), marker.into()).await.unwrap();
        }
        world.hosts.iter().for_each(|host| host.connect(Connection::Sound));
        join_all(world.hosts.iter().map(|host| world.start_server(host))).await;
    }

    /// With all mended, every sandbox and snapshot must have its content. Then all is removed.
    async fn finish(mut self) {
        let world = self.world;
        if self.is_troubled() {
            self.step(Vec::new(), Some(Trouble::Heal)).await;
        }
        if !world.is_cluster {
            self.step(Vec::new(), Some(Trouble::Restart { host: 0, drains: false })).await;
        }
        while self.troubled_at.is_some_and(|at| at.elapsed() <= 2 * LEASE) {
            self.step(Vec::new(), Some(Trouble::Wait(LEASE.as_secs() + 1))).await;
        }
        world.check_settled();
        let mut snapshots = world.model.lock().snapshots.clone().into_iter();
        loop {
            let records = world.records();
            let next = records.values().min_by_key(|record| record.is_paused());
            if let Some(record) = next {
                self.inspect_and_kill(&record.owner, &record.id).await;
            } else if let Some((id, (owner, _))) = snapshots.next() {
                let (from, policy) = (Some(id), Lifecycle::default());
                let create =
                    Call::Create { owner, from, policy, timeout: DAY, writes_volume: false };
                Client { world, is_alone: true, is_calm: true }.call(create).await.unwrap();
            } else {
                break;
            }
        }
        let library = |host: &Host| host.server().unwrap().sandboxes.library.clone();
        for (owner, id) in world
            .database
            .rows::<(String, String)>("SELECT owner, id FROM templates WHERE name IS NULL")
        {
            library(&world.hosts[0]).templates.remove(&owner, &id).await.unwrap();
        }
        sleep(Duration::from_secs(3)).await;
        for round in 0..if world.is_cluster { 2 } else { 1 } {
            // A cluster keeps an unused copy for an hour, which is skipped here.
            if round == 1 {
                world.database.rows::<()>("UPDATE unused SET since = since - 7200");
            }
            for host in &world.hosts {
                library(host).collect(None).await.unwrap();
            }
        }
        world.check_empty();
    }

    async fn inspect_and_kill(&self, owner: &str, id: &str) {
        let (world, client) =
            (self.world, Client { world: self.world, is_alone: true, is_calm: true });
        tracing::info!("INSPECT {id}");
        let inspect = async {
            client.call(Call::On(id.to_owned(), Action::Resume { reboot: false })).await?;
            client.call(Call::On(id.to_owned(), Action::Write(0))).await
        };
        if let Err(error) = inspect.await {
            let may_have_ended = world.model.lock().may_have_ended(world, id);
            let is_excused =
                may_have_ended && matches!(error, Error::NotFound(_) | Error::Conflict(_));
            assert!(is_excused, "sandbox {id} is of no use: {}", error_chain(&error));
        }
        let kill = client.send(Some(id), |it| {
            let (owner, id) = (owner.to_owned(), id.to_owned());
            Box::pin(async move { it.sandboxes.kill(&owner, &id).await })
        });
        let killed = timeout(PATIENCE, kill).await.expect("a kill is stuck");
        assert!(!world.records().contains_key(id), "sandbox {id} cannot be killed: {killed:?}");
        world.model.lock().sandboxes.remove(id);
    }
}
