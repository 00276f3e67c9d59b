//! Images that have been converted and never started, as most are in training.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_protocol::api::NewSandbox;
use coppice_protocol::storage::Convert;
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::{HeaderMap, Request, header};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use super::images::write_layer;
use super::servers::Server;
use super::{from_image, space};
use crate::create::DEMAND;
use crate::report::{Stages, columns};
use crate::{Run, host};

const IDLE: Duration = Duration::from_secs(15);
const OCI: &str = "application/vnd.oci.image";

/// A registry of images that each add 1 MiB to the root file system of `base`.
pub(crate) struct Registry<'a> {
    run: &'a Run<'a>,
    server: Server,
    base: Value,
}

impl<'a> Registry<'a> {
    pub(crate) async fn start(run: &'a Run<'a>) -> Result<Self> {
        let mut this =
            Self { run, server: Server::registry(run.scratch).await?, base: Value::Null };
        this.base = this.add_blob("layer.v1.tar", std::fs::read(run.rootfs)?).await?;
        Ok(this)
    }

    /// Publishes a new image, and has the node convert it.
    pub(crate) async fn converted(&self) -> Result<NewSandbox> {
        let path = self.server.folder.path().join("layer.tar");
        write_layer(&path, &coppice_model::ids::id(), 1, 0x0f)?;
        self.converted_with(std::fs::read(path)?).await
    }

    /// The same, with this tar as its own layer.
    pub(crate) async fn converted_with(&self, layer: Vec<u8>) -> Result<NewSandbox> {
        let tag = coppice_model::ids::id();
        let layers = [self.base.clone(), self.add_blob("layer.v1.tar", layer).await?];
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let rootfs =
            json!({"type": "layers", "diff_ids": layers.each_ref().map(|it| &it["digest"])});
        let config = json!({"architecture": architecture, "os": "linux", "rootfs": rootfs});
        let config = self.add_blob("config.v1+json", config.to_string().into()).await?;
        let manifest = json!({"schemaVersion": 2, "config": config, "layers": layers});
        let url = format!("http://{}/v2/task/manifests/{tag}", self.server.address);
        let request =
            Request::put(url).header(header::CONTENT_TYPE, format!("{OCI}.manifest.v1+json"));
        self.send(request, manifest.to_string().into()).await?;
        let image = format!("{}/task:{tag}", self.server.address);
        self.run
            .coppice
            .client
            .convert(&Convert { image: image.clone(), ..Convert::default() })
            .await?;
        Ok(from_image(&image))
    }

    /// It serves until that is dropped.
    pub(crate) fn into_server(self) -> impl Sized + use<> {
        self.server
    }

    /// Returns its descriptor.
    async fn add_blob(&self, kind: &str, blob: Vec<u8>) -> Result<Value> {
        let (digest, size) = (format!("sha256:{:x}", Sha256::digest(&blob)), blob.len());
        let begin = Request::post(format!("http://{}/v2/task/blobs/uploads/", self.server.address));
        let headers = self.send(begin, Vec::new()).await?;
        let upload =
            headers.get(header::LOCATION).context("an upload has no location")?.to_str()?;
        self.send(Request::put(format!("{upload}&digest={digest}")), blob).await?;
        Ok(json!({"mediaType": format!("{OCI}.{kind}"), "digest": digest, "size": size}))
    }

    async fn send(
        &self,
        request: hyper::http::request::Builder,
        body: Vec<u8>,
    ) -> Result<HeaderMap> {
        let body = Full::<Bytes>::from(body).map_err(Into::into).boxed_unsync();
        let (answer, _) = self.run.coppice.http.request(request.body(body)?).await?.into_parts();
        ensure!(answer.status.is_success(), "the registry answered {}", answer.status);
        Ok(answer.headers)
    }
}

impl Run<'_> {
    pub(crate) async fn first_start(&mut self) -> Result<()> {
        let (mut rows, mut stages) = (Vec::new(), Stages::default());
        let (registry, layers) = (Registry::start(self).await?, self.node.store.dir.path());
        // Like `base`, the generic guest starts from a warm page cache.
        self.coppice.kill(&self.coppice.start(registry.converted().await?, "true").await?).await?;
        for _ in 0..self.options.rounds {
            let (image, before) = (registry.converted().await?, space(layers));
            let (first, sandbox) =
                self.staged(&mut stages, self.coppice.start(image, "true")).await?;
            self.coppice.kill(&sandbox).await?;
            let (restore, sandbox) =
                self.staged(&mut Stages::default(), self.coppice.used()).await?;
            self.coppice.kill(&sandbox).await?;
            rows.push([first, restore, space(layers) - before]);
        }
        let [first, restore, stored] = columns(&rows);
        let measure = self.report.add("first start of an image, and a command", "ms", &first);
        measure.staged(&stages).against("base, pool off", &restore).within(2.0);
        self.report
            .add("stored by that start", "MiB", &[stored.into_iter().fold(0.0, f64::max)])
            .at_most(8.0);
        Ok(())
    }

    /// This node has no `base` with the pool off to compare with, and the bare engine is no slower.
    pub(crate) async fn first_start_from_pool(&mut self) -> Result<()> {
        let (mut rows, mut stages) = (Vec::new(), Stages::default());
        let registry = Registry::start(self).await?;
        let mut earlier = registry.converted().await?;
        for _ in 0..self.options.rounds {
            let image = registry.converted().await?;
            self.make_demand(&std::mem::replace(&mut earlier, image.clone()), DEMAND).await?;
            self.served.await_pools().await?;
            let (first, sandbox) =
                self.staged(&mut stages, self.coppice.start(image, "true")).await?;
            self.coppice.kill(&sandbox).await?;
            self.served.await_pools().await?;
            rows.push([first, self.bare_round().await?[3]]);
        }
        let [first, bare] = columns(&rows);
        let measure = self.report.add("first start and a command, pool warm", "ms", &first);
        measure.staged(&stages).against("base on the bare engine", &bare).within(2.0);
        Ok(())
    }

    /// One more sandbox is there throughout, so what all of them share is not counted.
    pub(crate) async fn image_memory(&mut self) -> Result<()> {
        let (registry, mut images) = (Registry::start(self).await?, Vec::new());
        for _ in 0..self.options.sandboxes {
            images.push(registry.converted().await?);
        }
        self.coppice.start(registry.converted().await?, "true").await?;
        sleep(IDLE).await;
        let count = f64::from(self.options.sandboxes);
        let gauge = host::Gauge::start(64.0 * count)?;
        self.several(images, |image| self.coppice.start(image, "true")).await?;
        sleep(IDLE).await;
        let each = gauge.growth_mib()? / count;
        self.report.add("memory of an idle sandbox, each of another image", "MiB", &[each]);
        self.coppice.tidy().await
    }
}
