//! Makes a template from an image: convert, grow, boot once, capture.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use coppice_image::{Credentials, Observer};
use coppice_layers::LayerId;
use coppice_net::Attached;
use coppice_protocol::envd;
use coppice_vmm::{EngineKind, Machine};
use parking_lot::Mutex;

use super::{Image, Origin, Reference, Size, Template};
use crate::capture::{Flush, Keep, Then};
use crate::error::Result;
use crate::instance::Instance;
use crate::manifest::{Chain, Defaults, Manifest, Runtime};
use crate::node::Node;
use crate::parts::Mode;
use crate::store::{Pins, Snapshot, Store};
use crate::{blocking, guest, ids};

/// A guest reports its free pages two seconds after it frees them. Captured sooner, every
/// sandbox would do that work again.
const FREE_PAGE_REPORT: Duration = Duration::from_millis(2500);
/// The kernel makes up its boot ID when it is first read, and a boot should have only one.
const WARM_UP: &str = "read < /proc/sys/kernel/random/boot_id";
const WARM_UP_LIMIT: Duration = Duration::from_secs(60);

pub enum Source {
    Registry(Option<Credentials>),
    /// What [`coppice_image::LocalImage`] exports.
    Stream(Box<dyn Read + Send>),
}

/// Told the step, the bytes done and the bytes in all, which are 0 if unknown.
pub type Progress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

struct Conversion {
    store: Arc<Store>,
    pins: Mutex<Vec<Pins>>,
    progress: Progress,
}

impl Observer for Conversion {
    fn claim(&self, layer: LayerId) {
        self.pins.lock().push(self.store.pin(&[layer]));
    }

    fn progress(&self, step: &str, done: u64, total: u64) {
        (self.progress)(step, done, total);
    }
}

impl Node {
    /// Checks a request for a template, and returns the work, which goes on if it is dropped.
    pub async fn build(
        self: &Arc<Self>,
        owner: &str,
        name: &str,
        size: Size,
        label: String,
        source: Source,
        progress: Progress,
    ) -> Result<impl Future<Output = Result<Template>> + use<>> {
        size.check()?;
        let name = Reference::for_new(owner, name)?;
        self.claim(owner, &name.name, true).await?;
        let (node, owner) = (self.clone(), owner.to_owned());
        let task = tokio::spawn(async move {
            let (store, pins) = (node.store.clone(), Mutex::default());
            let conversion = Arc::new(Conversion { store, pins, progress });
            let image = convert(&conversion, &label, source, size).await?;
            conversion.progress("boot", 0, 0);
            let _open = node.admit().await?;
            let booted = node.boot(&image).await?;
            let origin =
                Origin::Image(Image { label, size, layers: image.manifest.disk.layers.len() });
            node.keep(&owner, Some(name), origin, &booted, None).await
        });
        Ok(async { task.await? })
    }

    /// A template to start from. One that came from an image has no state worth keeping, so if
    /// its memory does not fit this host it is booted again.
    pub async fn runnable(
        &self,
        owner: &str,
        reference: &str,
    ) -> Result<(Template, Arc<Snapshot>)> {
        self.boot_again_if(owner, reference, |saved| self.host.misfit(saved).is_some()).await
    }

    /// Boots a template from an image again, unless it has today's kernel, guest tools and VMM.
    pub async fn renew(&self, owner: &str, reference: &str) -> Result<()> {
        self.boot_again_if(owner, reference, |saved| !self.host.is_current(saved)).await.map(drop)
    }

    async fn boot_again_if(
        &self,
        owner: &str,
        reference: &str,
        is_stale: impl Fn(&Runtime) -> bool,
    ) -> Result<(Template, Arc<Snapshot>)> {
        let stale = |Template { record: build, .. }: &Template| {
            let memory = build.manifest.memory.as_ref()?;
            build.image.as_ref().filter(|_| is_stale(&memory.runtime)).cloned()
        };
        let found = self.template(owner, reference).await?;
        if stale(&found.0).is_none() {
            return Ok(found);
        }
        // Those who wait here find that the first has done the work.
        let _refreshing = self.refreshing.lock().await;
        let (template, snapshot) = self.template(owner, reference).await?;
        let Some(image) = stale(&template) else { return Ok((template, snapshot)) };
        tracing::info!(template = reference, "booting a template again for this host");
        let mut manifest = Manifest { memory: None, ..snapshot.manifest.clone() };
        manifest.disk.layers.truncate(image.layers);
        manifest.disk.base = image.layers;
        let _open = self.admit().await?;
        let booted = self.boot(&self.store.snapshot(manifest, Arc::default())).await?;
        let name = template.key.name.map(|name| Reference { name, tag: Some(template.key.tag) });
        let replacing = Some(template.record.id.as_str());
        Ok((self.keep(owner, name, Origin::Image(image), &booted, replacing).await?, booted))
    }

    /// Boots a disk, with no network, and captures it ready for its first command.
    async fn boot(&self, disk: &Snapshot) -> Result<Arc<Snapshot>> {
        let token = ids::token();
        let identity = guest::identity("template", &token, &disk.manifest);
        let network = async { Ok(Attached::isolated().await?) };
        let mut instance = Instance::start(self, disk, Mode::Boot, identity, network).await?;

        // What a shell reads and envd touches is then in memory that all sandboxes share. An
        // image whose shell fails still makes a template: its users will see why.
        let warm_up = async {
            let request = guest::command(&token, WARM_UP).ok()?;
            guest::read(instance.link.send(envd::PORT, request).await.ok()?).await.ok()
        };
        let _ = tokio::time::timeout(WARM_UP_LIMIT, warm_up).await;
        instance.flush(Flush::Must).await?;
        if self.host.engine() == EngineKind::Firecracker {
            tokio::time::sleep(FREE_PAGE_REPORT).await;
        }
        let captured = instance.capture(self, Keep::Everything, Then::StayStopped).await?;
        instance.end(self).await;

        let mut manifest = captured.manifest.clone();
        manifest.disk.base = manifest.disk.layers.len();
        if let Some(memory) = &mut manifest.memory {
            (memory.chain.base, memory.mapped) =
                (memory.chain.layers.len(), memory.chain.layers.len());
        }
        Ok(self.store.snapshot(manifest, captured.state.clone()))
    }
}

/// The image as a disk of the right size.
async fn convert(
    conversion: &Arc<Conversion>,
    label: &str,
    source: Source,
    size: Size,
) -> Result<Arc<Snapshot>> {
    let (dir, observer) = (conversion.store.dir.clone(), conversion.clone());
    let image = match source {
        Source::Registry(credentials) => {
            coppice_image::pull(label, credentials, &dir, observer).await?
        }
        Source::Stream(stream) => {
            let dir = dir.clone();
            blocking(move || coppice_image::import(stream, &dir, &*observer)).await?
        }
    };
    let (below, top) = (image.layers.clone(), LayerId::random());
    conversion.claim(top);
    let disk_bytes =
        blocking(move || coppice_image::grow(&dir, &below, size.disk_mib << 20, top)).await?;
    let layers = [image.layers, vec![top]].concat();
    let coppice_image::Config { env, user, workdir, .. } = image.config;
    let manifest = Manifest {
        machine: Machine::new(size.cpus, size.memory_mib),
        disk: Chain { base: layers.len(), layers },
        disk_bytes,
        memory: None,
        defaults: Defaults { env, user, workdir },
    };
    Ok(conversion.store.snapshot(manifest, Arc::default()))
}
