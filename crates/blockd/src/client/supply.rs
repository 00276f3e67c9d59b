//! Answers the daemon when a guest reads what the layer folder lacks.

use std::{fs, io, os::unix::fs::DirBuilderExt, path::Path, sync::Arc, time::Duration};

use coppice_layers::Wanted;
use coppice_protocol::error_chain;
use coppice_supervise::{catch, supervise};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    task::JoinSet,
};

use crate::{Result, error::Context, layout};

/// Listens in the daemon's folder, and returns the endless work of passing requests to `fetch`.
/// That work is supervised already. Start it before the daemon: a worker that recovers may need it.
pub fn supply<F>(
    dir: &Path,
    fetch: impl Fn(Wanted) -> F + Clone + Send + 'static,
) -> Result<impl Future<Output = ()> + Send + 'static>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let listen = || {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let (_folder, path) = layout::short_path(dir, layout::SUPPLY)?;
        let _ = fs::remove_file(&path);
        UnixListener::bind(path)
    };
    let listener = listen().cannot(format_args!("listen in {}", dir.display()))?;
    let listener = Arc::new(listener);
    Ok(supervise("the supply of layers", move || accept(listener.clone(), fetch.clone())))
}

async fn accept<F: Future<Output = io::Result<()>> + Send + 'static>(
    listener: Arc<UnixListener>,
    fetch: impl Fn(Wanted) -> F + Clone + Send + 'static,
) {
    let mut answers = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                answers.spawn(catch("a fetch for the block daemon", answer(stream, fetch.clone())));
            }
            // The process is most likely out of descriptors, so an immediate retry would spin.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
        while answers.try_join_next().is_some() {}
    }
}

async fn answer<F: Future<Output = io::Result<()>>>(
    stream: UnixStream,
    fetch: impl FnOnce(Wanted) -> F,
) -> io::Result<()> {
    let (mut stream, mut line) = (BufReader::new(stream), String::new());
    stream.read_line(&mut line).await?;
    let fetched = fetch(serde_json::from_str(&line)?).await.map_err(|error| error_chain(&error));
    stream.write_all((serde_json::to_string(&fetched)? + "\n").as_bytes()).await
}
