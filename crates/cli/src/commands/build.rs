//! `build`.

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_client::Client;
use coppice_protocol::builds::{BuildLog, Dockerfile, NewBuild, Reserved, StartBuild};
use coppice_recipe::{Recipe, decode, pack_context};
use sha2::{Digest, Sha256};

use super::images::{self, Size};
use crate::output::Format;
use crate::pipe::Pipe;
use crate::progress::Bar;
use crate::signals::Signals;
use crate::values;

#[derive(clap::Args)]
pub struct Build {
    /// The build context
    dir: PathBuf,
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The template's name, which may end in :TAG
    #[arg(long)]
    name: String,
    /// A value for an ARG
    #[arg(long, value_name = "KEY[=VALUE]", value_parser = values::variable)]
    build_arg: Vec<(String, String)>,
    /// For `RUN --mount=type=secret`: id=ID,src=FILE or id=ID,env=VARIABLE
    #[arg(long, value_parser = secret)]
    secret: Vec<(String, String)>,
    /// The stage to build [default: the last]
    #[arg(long = "target", value_name = "STAGE")]
    stage: Option<String>,
    /// Do not run CMD, ENTRYPOINT or HEALTHCHECK
    #[arg(long)]
    no_start: bool,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// A setting of the egress gateway, such as coppice.replay=NAME
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::pair)]
    metadata: Vec<(String, String)>,
    #[command(flatten)]
    size: Size,
    #[command(flatten)]
    format: Format,
}

/// An ID, and the secret in base64.
fn secret(text: &str) -> Result<(String, String), String> {
    let get = |keys: &[&str]| {
        text.split(',').filter_map(|pair| pair.split_once('=')).find(|(key, _)| keys.contains(key))
    };
    let (_, id) = get(&["id"]).ok_or("expected id=ID, and src=FILE or env=VARIABLE")?;
    let bytes = match (get(&["src", "source"]), get(&["env"]).map_or(id, |(_, name)| name)) {
        (Some((_, path)), _) => std::fs::read(path).map_err(|error| format!("{path}: {error}"))?,
        (None, name) => std::env::var(name).map_err(|error| format!("{name}: {error}"))?.into(),
    };
    Ok((id.to_owned(), BASE64_STANDARD.encode(bytes)))
}

fn read_text(path: &Path) -> Result<String> {
    std::fs::read(path)
        .and_then(|bytes| decode(&bytes))
        .with_context(|| format!("cannot read {}", path.display()))
}

impl Build {
    pub async fn run(self, client: &Client, signals: &mut Signals) -> Result<u8> {
        let usual = ["Dockerfile", "dockerfile", "Containerfile"].map(|name| self.dir.join(name));
        let path =
            self.file.as_ref().or(usual.iter().find(|path| path.exists())).unwrap_or(&usual[0]);
        let mut file = Dockerfile {
            text: read_text(path)?,
            target: self.stage,
            no_start: self.no_start,
            args: self.build_arg.into_iter().collect(),
            secrets: self.secret.into_iter().collect(),
            ..Dockerfile::default()
        };
        let recipe = Recipe::from_dockerfile(&file.text, file.args.clone(), file.target.as_deref());
        for image in recipe.with_context(|| path.display().to_string())?.images() {
            // What is no reference may be a template's name.
            if let Ok(Some(login)) = images::login(image) {
                file.logins.insert(image.clone(), login);
            }
        }
        let ignores = [path.with_added_extension("dockerignore"), self.dir.join(".dockerignore")];
        let ignore =
            ignores.iter().find(|path| path.exists()).map(|path| read_text(path)).transpose()?;

        let Size { cpus: cpu_count, memory: memory_mb, disk: min_free_disk_mb } = self.size;
        let new = NewBuild {
            name: Some(self.name.clone()),
            cpu_count,
            memory_mb,
            min_free_disk_mb,
            ..NewBuild::default()
        };
        let build = signals.guard(async { Ok(client.reserve_build(&new).await?) }).await?;
        let work = async {
            file.context =
                Some(send_context(client, &build, self.dir, ignore.unwrap_or_default()).await?);
            let start = StartBuild {
                dockerfile: Some(file),
                force: Some(self.no_cache),
                metadata: (!self.metadata.is_empty()).then(|| self.metadata.into_iter().collect()),
                ..StartBuild::default()
            };
            client.start_build(&build, &start).await?;
            follow(client, &build).await
        };
        if let Err(error) = signals.guard(work).await {
            let _ = tokio::time::timeout(Duration::from_secs(5), client.cancel_build(&build)).await;
            return Err(error);
        }
        self.format.one(&client.template(&self.name).await?).await.map(|()| 0)
    }
}

/// Uploads the context unless the node has it, and returns its hash.
async fn send_context(
    client: &Client,
    build: &Reserved,
    dir: PathBuf,
    ignore: String,
) -> Result<String> {
    let pack = move || {
        let (mut tar, mut hash) = (tempfile::tempfile()?, Sha256::new());
        pack_context(&dir, &ignore, io::BufWriter::new(&tar))?;
        tar.rewind()?;
        let size = io::copy(&mut tar, &mut hash)?;
        tar.rewind().map(|()| (tar, size, hex::encode(hash.finalize())))
    };
    let (tar, size, hash) =
        tokio::task::spawn_blocking(pack).await?.context("cannot pack the build context")?;
    let link = client.upload_link(build, &hash).await?;
    if !link.present {
        let bar = Bar::terminal_only();
        let (body, failure) = Pipe::from_reader(tar)
            .into_body(|sent| bar.progress("Sending the context", sent, size));
        tokio::select! {
            sent = client.upload(&link, body) => sent?,
            error = failure => return Err(error.into()),
        }
    }
    Ok(hash)
}

async fn follow(client: &Client, build: &Reserved) -> Result<()> {
    let show = |entry: &BuildLog| {
        let _ = writeln!(io::stderr(), "{}", crate::output::sanitise(&entry.message));
    };
    match client.follow_build(build, show).await?.reason {
        // The reason's later lines repeat the step's output, which has just been shown.
        Some(reason) => bail!("{}", reason.message.lines().next().unwrap_or_default()),
        None => Ok(()),
    }
}
