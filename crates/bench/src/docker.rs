//! Containers through `coppice docker`, beside sandboxes of the same image through the node's own API.
//!
//! Both sides have their default sizes. The requests are those of Docker's CLI, whose own start is
//! left out, as an SDK's is.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_docker::{Engine, Options};
use coppice_protocol::api::{NewSandbox, Sandbox};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;

use crate::report::{Stages, columns};
use crate::storage::Registry;
use crate::subject::{program, succeeded};
use crate::{Run, host, sample};

const IDLE: Duration = Duration::from_secs(15);

/// One run of Docker's CLI, which has a connection of its own.
struct Cli(SendRequest<Full<Bytes>>);

impl Cli {
    async fn start(socket: &Path) -> Result<Self> {
        let (sender, connection) =
            handshake(TokioIo::new(UnixStream::connect(socket).await?)).await?;
        tokio::spawn(connection);
        let mut this = Self(sender);
        this.call(Method::HEAD, "/_ping", Value::Null).await.map(|_| this)
    }

    /// Returns the answer if that is JSON.
    async fn call(&mut self, method: Method, path: &str, body: Value) -> Result<Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = Request::builder().method(method).uri(path).body(body.into())?;
        self.0.ready().await?;
        let (head, body) = self.0.send_request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(head.status.is_success(), "{path} answered {body:?}");
        Ok(serde_json::from_slice(&body).unwrap_or_default())
    }

    async fn create(&mut self, path: &str, body: Value) -> Result<String> {
        let made = self.call(Method::POST, path, body).await?;
        Ok(made["Id"].as_str().context("an answer has no ID")?.to_owned())
    }
}

struct Docker {
    socket: PathBuf,
    image: String,
}

impl Docker {
    async fn run_and_exec(&self) -> Result<String> {
        let mut cli = Cli::start(&self.socket).await?;
        let config = json!({"Image": self.image, "Cmd": ["sleep", "infinity"]});
        let id = cli.create("/containers/create", config).await?;
        cli.call(Method::POST, &format!("/containers/{id}/start"), Value::Null).await?;
        self.exec(&id).await.map(|()| id)
    }

    async fn exec(&self, id: &str) -> Result<()> {
        let mut cli = Cli::start(&self.socket).await?;
        cli.call(Method::GET, &format!("/containers/{id}/json"), Value::Null).await?;
        let config = json!({"Cmd": ["/bin/true"], "AttachStdout": true, "AttachStderr": true});
        let exec = cli.create(&format!("/containers/{id}/exec"), config).await?;
        cli.call(Method::POST, &format!("/exec/{exec}/start"), json!({})).await?;
        let ended = cli.call(Method::GET, &format!("/exec/{exec}/json"), Value::Null).await?;
        ensure!(ended["ExitCode"] == 0, "an exec failed: {ended}");
        Ok(())
    }
}

impl Run<'_> {
    pub(crate) async fn docker(&mut self) -> Result<()> {
        let registry = Registry::start(self).await?;
        let (new, socket) = (registry.converted().await?, self.scratch.join("docker.sock"));
        let options =
            Options { group: "bench".into(), cpus: None, memory_mib: None, disk_mib: None };
        let engine = Engine::open(self.coppice.another()?.client, options).await?;
        let listener = UnixListener::bind(&socket)?;
        let docker = Docker { socket, image: new.image.clone().unwrap_or_default() };
        let _server = registry.into_server();
        let work = async {
            let pull = format!("/images/create?fromImage={}", docker.image);
            Cli::start(&docker.socket).await?.call(Method::POST, &pull, Value::Null).await?;
            // These two stay, so what all of a kind share is warm, and is not counted.
            docker.run_and_exec().await?;
            self.create_and_run(&new).await?;
            self.docker_times(&docker, &new).await?;
            self.docker_memory(&docker, &new).await
        };
        let measured = tokio::select! {
            measured = work => measured,
            never = engine.serve(listener) => match never {},
        };
        engine.remove_group().await?;
        measured.and(self.coppice.tidy().await)
    }

    async fn create_and_run(&self, new: &NewSandbox) -> Result<Sandbox> {
        let sandbox = self.coppice.create_as(new.clone()).await?;
        self.run_true(&sandbox).await.map(|()| sandbox)
    }

    async fn run_true(&self, sandbox: &Sandbox) -> Result<()> {
        let request = program(&sandbox.envd_access_token, "/bin/true", &[])?;
        succeeded(self.coppice.send(sandbox, request).await?).await
    }

    async fn docker_times(&mut self, docker: &Docker, new: &NewSandbox) -> Result<()> {
        let (mut rows, mut stages) = (Vec::new(), Stages::default());
        for _ in 0..self.options.rounds {
            let (first, id) = self.staged(&mut stages, docker.run_and_exec()).await?;
            let (next, ()) = sample(docker.exec(&id)).await?;
            self.coppice.client.kill(&id).await?;
            let (own_first, sandbox) =
                self.staged(&mut Stages::default(), self.create_and_run(new)).await?;
            let (own_next, ()) = sample(self.run_true(&sandbox)).await?;
            self.coppice.kill(&sandbox).await?;
            rows.push([first, next, own_first, own_next]);
        }
        let [first, next, own_first, own_next] = columns(&rows);
        let measure = self.report.add("docker run -d and a first exec", "ms", &first);
        measure.staged(&stages).against("a create and a command", &own_first).within(1.2);
        self.report.add("docker exec", "ms", &next).against("a command", &own_next).within(1.1);
        Ok(())
    }

    async fn docker_memory(&mut self, docker: &Docker, new: &NewSandbox) -> Result<()> {
        let (all, count) = (0..self.options.idle, f64::from(self.options.idle));
        let mut each = [0.0; 2];
        for (each, is_docker) in each.iter_mut().zip([true, false]) {
            sleep(IDLE).await;
            let is_qemu = self.node.config.engine == coppice_vmm::EngineKind::Qemu;
            let gauge = host::Gauge::start(if is_qemu { 96.0 } else { 24.0 } * count)?;
            let start = async |_| match is_docker {
                true => docker.run_and_exec().await,
                false => Ok(self.create_and_run(new).await?.sandbox_id),
            };
            let ids = self.several(all.clone(), start).await?;
            sleep(IDLE).await;
            *each = gauge.growth_mib()? / count;
            self.several(&ids, async |id| Ok(self.coppice.client.kill(id).await?)).await?;
        }
        let measure = self.report.add("memory of an idle container", "MiB", &each[..1]);
        measure.against("an idle sandbox", &each[1..]).within(1.0);
        Ok(())
    }
}
