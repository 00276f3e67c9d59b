//! The fake machine. It keeps its guests' numbers in real layers, pins those as the real one does,
//! and takes time and can fail at the same steps.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use coppice_layers::{LayerDir, LayerId};
use coppice_machine::{
    Adopted, Host, Hypervisor, Instance, Keep, Link, Lost, Observer, Start, Then, Uncache,
};
use coppice_model::{Chain, Context, Error, Manifest, Memory, Record, Result, ids};
use coppice_net::Policy;
use coppice_store::{Pins, Snapshot, Store};
use coppice_vmm::{Meter, Signal, Switch};
use futures_util::future::BoxFuture;
use tokio::time::sleep;

use crate::guest::{Content, Envd, Guest, GuestState, VOLUME_SLOT};
use crate::world::Process;

pub const DEVICE_BYTES: u64 = 4 * SLOT_BYTES as u64;
const SLOT_BYTES: usize = 4096;

/// A layer that has the chosen slots of `content`, or none if there are none.
pub fn write_layer(dir: &LayerDir, content: Content, chosen: [bool; 4]) -> Result<Vec<LayerId>> {
    if chosen == [false; 4] {
        return Ok(Vec::new());
    }
    let mut writer = dir.writer(LayerId::random(), DEVICE_BYTES)?;
    for slot in (0..4).filter(|&slot| chosen[slot]) {
        let mut block = [1; SLOT_BYTES];
        block[..8].copy_from_slice(&content[slot].to_le_bytes());
        writer.write((slot * SLOT_BYTES) as u64, &block)?;
    }
    Ok(writer.finish()?)
}

fn read_layers(dir: &LayerDir, layers: &[LayerId]) -> Content {
    let stack = dir.stack(layers).unwrap_or_else(|error| panic!("a layer in use is gone: {error}"));
    std::array::from_fn(|slot| {
        let mut block = [0; SLOT_BYTES];
        stack.read_at(&mut block, (slot * SLOT_BYTES) as u64).unwrap();
        u64::from_le_bytes(block[..8].try_into().unwrap())
    })
}

/// A little, and now and then much more.
async fn take_time() {
    let longest = if fastrand::u8(..16) == 0 { 2000 } else { 20 };
    sleep(Duration::from_millis(fastrand::u64(..longest))).await;
}

#[derive(Clone)]
pub struct FakeHypervisor {
    pub host: Arc<Host>,
    pub process: Arc<Process>,
    pub store: Arc<Store>,
}

impl FakeHypervisor {
    /// Takes time, and fails if a fault is due or the server died.
    async fn step(&self, operation: &'static str, step: &'static str) -> Result<()> {
        take_time().await;
        self.store.tasks.steps(operation).fails_at(step)?;
        if self.process.is_dead() { Err("its server has died").step("use a VM") } else { Ok(()) }
    }

    fn instance(&self, guest: Arc<Guest>, manifest: Manifest) -> FakeInstance {
        let link = Arc::new(Link::new(Arc::new(Envd(guest.clone()))));
        let mut instance = FakeInstance {
            hypervisor: self.clone(),
            guest,
            link,
            manifest,
            pins: None,
            saved: None,
            is_left: false,
        };
        instance.rebase(None);
        instance
    }

    async fn launch(
        &self,
        sandbox: &str,
        snapshot: &Snapshot,
        saved: Option<&Memory>,
    ) -> Result<FakeInstance> {
        let mut manifest = snapshot.manifest.clone();
        let fetched = self.store.prepare(&manifest, saved, coppice_store::Learn::Nothing).await;
        self.step("start", "vm").await?;
        assert!(
            !matches!(fetched, Err(Error::Step { .. })),
            "a layer in use is gone: {:?}",
            fetched.err()
        );
        fetched?;
        let read = |chain: &Chain| read_layers(&self.store.local, &chain.layers);
        let mut disk = read(&manifest.disk);
        manifest
            .drives
            .iter()
            .for_each(|drive| disk[VOLUME_SLOT] = read(&drive.chain)[VOLUME_SLOT]);
        let (mut memory, mut dirty) =
            (saved.map_or(disk, |saved| read(&saved.chain)), [saved.is_none(); 4]);
        // The device state says how many drives the guest had mounted.
        if saved.is_some()
            && manifest.drives.len() > usize::from(*snapshot.state.first().expect("a device state"))
        {
            (memory[VOLUME_SLOT], dirty[VOLUME_SLOT]) = (disk[VOLUME_SLOT], true);
        }
        let booted =
            Memory { chain: Chain::default(), mapped: 0, runtime: self.host.runtime.clone() };
        manifest.memory = Some(saved.cloned().unwrap_or(booted));
        let (server, stacks) =
            (self.process.clone(), manifest.disks().map(|it| it.layers.clone()).collect());
        let state = GuestState {
            server,
            memory,
            dirty,
            disk,
            unsealed: [false; 4],
            stacks,
            is_paused: false,
            is_frozen: false,
        };
        let name = format!("{sandbox}-{:.4}", ids::id());
        let guest = Arc::new(Guest {
            name,
            sandbox: sandbox.to_owned(),
            exited: Default::default(),
            state: state.into(),
        });
        self.process.world.add_guest(self.process.host, &guest);
        let instance = self.instance(guest, manifest);
        instance.step("start", "envd").await.map(|()| instance)
    }
}

#[async_trait]
impl Hypervisor for FakeHypervisor {
    fn host(&self) -> &Host {
        &self.host
    }

    async fn start(
        &self,
        Start { snapshot, mode, identity, .. }: Start<'_>,
    ) -> Result<Box<dyn Instance>> {
        Ok(Box::new(self.launch(&identity.sandbox_id, snapshot, mode.memory_of(snapshot)).await?))
    }

    async fn adopt(
        &self,
        running: &[Record],
        _: coppice_machine::PolicyOf<'_>,
    ) -> Result<Vec<Adopted>> {
        if self.process.is_dead() {
            return Err("its server has died").step("adopt VMs");
        }
        let mut left = self.process.host.guests.lock().clone();
        let adopt = |record: &Record| {
            let lost = |volumes| Lost { error: Error::NotFound("its VM ended".into()), volumes };
            let guest =
                record.vm().and_then(|name| left.remove(name)).ok_or_else(|| lost(Vec::new()))?;
            guest.state.lock().server = self.process.clone();
            let mut instance = self.instance(guest.clone(), record.manifest.clone());
            if guest.exited.is_cancelled() {
                let sealed = instance.seal_now();
                let drive = |()| {
                    (
                        instance.manifest.drives[0].clone(),
                        self.store.pin(&instance.manifest.layers()),
                    )
                };
                return Err(lost(
                    record
                        .written_volumes()
                        .take(1)
                        .zip([sealed])
                        .map(|(_, it)| it.map(drive))
                        .collect(),
                ));
            }
            instance.change(|state| (state.is_paused, state.is_frozen) = (false, false));
            Ok(Box::new(instance) as Box<dyn Instance>)
        };
        let adopted = running.iter().map(adopt).collect();
        left.values().for_each(|guest| self.process.host.remove_guest(guest));
        Ok(adopted)
    }
}

struct FakeInstance {
    hypervisor: FakeHypervisor,
    guest: Arc<Guest>,
    link: Arc<Link>,
    manifest: Manifest,
    pins: Option<Pins>,
    /// Its memory at its latest capture. What it has written since stays dirty.
    saved: Option<Content>,
    is_left: bool,
}

impl FakeInstance {
    async fn step(&self, operation: &'static str, step: &'static str) -> Result<()> {
        self.hypervisor.step(operation, step).await?;
        if self.guest.exited.is_cancelled() { Err("it has ended").step("use a VM") } else { Ok(()) }
    }

    /// A server that has died changes nothing.
    fn change(&self, change: impl FnOnce(&mut GuestState)) {
        if !self.hypervisor.process.is_dead() {
            change(&mut self.guest.state.lock());
            self.hypervisor.process.world.check_one_writer(&self.guest);
        }
    }

    fn seal_now(&mut self) -> Result<()> {
        let mut state = self.guest.state.lock();
        let GuestState { disk, unsealed, stacks, .. } = &mut *state;
        let drive = stacks.len() - 1;
        for (index, stack) in stacks.iter_mut().enumerate() {
            let is_on =
                |slot| unsealed[slot] && index == if slot == VOLUME_SLOT { drive } else { 0 };
            stack.extend(write_layer(
                &self.hypervisor.store.local,
                *disk,
                std::array::from_fn(is_on),
            )?);
        }
        *unsealed = [false; 4];
        drop(state);
        self.rebase(None);
        Ok(())
    }

    async fn snapshot(&mut self, keep: Keep, then: Then) -> Result<Arc<Snapshot>> {
        self.pause().await?;
        self.step("capture", "save").await?;
        let (memory, dirty) = {
            let state = self.guest.state.lock();
            (state.memory, state.dirty)
        };
        self.seal().await?;
        if then == Then::Run {
            self.saved = Some(memory);
            self.thaw().await;
        }
        let (store, mut manifest) = (&self.hypervisor.store, self.manifest.clone());
        let (Keep::Everything, Some(saved)) = (keep, &mut manifest.memory) else {
            return Ok(store.snapshot(Manifest { memory: None, ..manifest }, Arc::default()));
        };
        saved.chain.layers.extend(write_layer(&store.local, memory, dirty)?);
        // Nothing can fail between writing a layer and pinning it, but time passes.
        take_time().await;
        let state = [u8::try_from(manifest.drives.len()).unwrap()];
        Ok(store.snapshot(manifest, state.into()))
    }
}

impl Drop for FakeInstance {
    fn drop(&mut self) {
        if !self.is_left && !self.hypervisor.process.is_dead() {
            self.hypervisor.process.host.remove_guest(&self.guest);
        }
    }
}

#[async_trait]
impl Instance for FakeInstance {
    fn id(&self) -> &str {
        &self.guest.name
    }

    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn link(&self) -> &Arc<Link> {
        &self.link
    }

    fn switch(&self) -> Switch {
        let (process, guest) = (self.hypervisor.process.clone(), self.guest.clone());
        Switch(Arc::new(move |signal| match signal {
            _ if process.is_dead() => {}
            Signal::KILL => guest.exited.cancel(),
            _ => {
                guest.state.lock().is_frozen = signal == Signal::STOP;
                process.world.check_one_writer(&guest);
            }
        }))
    }

    fn meter(&self) -> Option<Meter> {
        None
    }

    fn observe(&mut self, _: Arc<dyn Observer>) {}

    async fn enforce(&mut self, _: Policy) -> Result<()> {
        self.step("network", "enforce").await
    }

    async fn pause(&self) -> Result<()> {
        self.step("capture", "stop").await.map(|()| self.change(|state| state.is_paused = true))
    }

    async fn thaw(&self) {
        self.change(|state| state.is_paused = false);
    }

    async fn make_room(&self) -> Result<()> {
        Ok(())
    }

    async fn capture(&mut self, keep: Keep, then: Then) -> Result<(Arc<Snapshot>, Duration)> {
        let snapshot = self.snapshot(keep, then).await;
        if snapshot.is_err() {
            self.thaw().await;
        }
        Ok((snapshot?, Duration::ZERO))
    }

    fn rebase(&mut self, memory: Option<Memory>) {
        let stacks = self.guest.state.lock().stacks.clone();
        self.manifest.disks_mut().zip(stacks).for_each(|(chain, stack)| chain.layers = stack);
        self.manifest.memory = memory.or(self.manifest.memory.take());
        self.pins = Some(self.hypervisor.store.pin(&self.manifest.layers()));
    }

    async fn forget_saved(&self) -> Result<()> {
        self.step("capture", "forget").await?;
        let saved = self.saved.expect("a capture");
        self.change(|state| {
            state.dirty = std::array::from_fn(|slot| state.memory[slot] != saved[slot])
        });
        Ok(())
    }

    /// Its disks outlast its guest.
    async fn seal(&mut self) -> Result<()> {
        self.hypervisor.step("capture", "seal").await?;
        self.seal_now()
    }

    async fn restack(&mut self, manifest: &Manifest) -> Result<()> {
        self.hypervisor.step("merge", "swap").await?;
        self.change(|state| state.stacks = manifest.disks().map(|it| it.layers.clone()).collect());
        self.rebase(None);
        Ok(())
    }

    fn can_spill(&self) -> bool {
        true
    }

    async fn replace_vmm(self: Box<Self>, id: &str, saved: &Snapshot) -> Result<Box<dyn Instance>> {
        let hypervisor = self.hypervisor.clone();
        self.end().await;
        Ok(Box::new(hypervisor.launch(id, saved, saved.manifest.memory.as_ref()).await?))
    }

    fn set_low_priority(&self, _: bool) {}

    async fn balloon(&mut self, _: u32) -> Result<()> {
        Ok(())
    }

    fn uncache(&self, _: Uncache) -> BoxFuture<'static, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    async fn lost(&self) -> coppice_machine::Loss {
        self.guest.exited.cancelled().await;
        coppice_protocol::records::Verdict::machine("its VM ended").into()
    }

    async fn end(self: Box<Self>) {
        self.link.end();
        sleep(Duration::from_millis(fastrand::u64(..20))).await;
    }

    fn leave(mut self: Box<Self>) {
        self.link.end();
        self.is_left = true;
        std::mem::forget(self.pins.take());
    }
}
