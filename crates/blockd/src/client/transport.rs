//! Gets requests to the daemon, through its restarts, and starts it when there is none.

use std::{io, process::Stdio, time::Duration};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    process::Command,
    sync::Semaphore,
    time::sleep,
};

use crate::{
    Config, Error, Result,
    error::Context,
    layout,
    protocol::{Envelope, Request, VERSION},
};

/// Requests in flight at once. Each takes a connection, and a thread in the daemon.
const CONNECTIONS: usize = 32;
/// Releases and syncs wait for the kernel, so they have turns of their own. Starts, and seals
/// during which a guest stands still, would otherwise queue behind a burst of them.
const SLOW_CONNECTIONS: usize = 16;

/// Tries of one request. With the growing pauses between them they last about 25 s.
const TRIES: u32 = 100;
const PAUSE_STEP: Duration = Duration::from_millis(5);

type Connection = BufReader<UnixStream>;

pub struct Transport {
    pub config: Config,
    /// One for views and one for all else, since a start asks for its memory and its disk at once.
    /// That is enough between bursts, and a connection is cheap to make.
    idle: Mutex<[Option<Connection>; 2]>,
    permits: Semaphore,
    slow_permits: Semaphore,
    launching: tokio::sync::Mutex<()>,
}

fn lane(request: &Request) -> usize {
    matches!(request, Request::View { .. }).into()
}

impl Transport {
    pub fn new(config: Config) -> Self {
        let [permits, slow_permits] = [CONNECTIONS, SLOW_CONNECTIONS].map(Semaphore::new);
        Self {
            config,
            idle: Mutex::default(),
            permits,
            slow_permits,
            launching: Default::default(),
        }
    }

    pub async fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let is_slow = matches!(request, Request::Release { .. } | Request::Uncache { .. });
        let _permit = if is_slow { &self.slow_permits } else { &self.permits }.acquire().await;
        let mut tries = 0;
        loop {
            let idle = self.idle.lock()[lane(request)].take();
            let connection = match idle {
                Some(connection) => Ok(connection),
                None => self.connect_or_launch().await?,
            };
            let error = match async { self.exchange(connection?, request).await }.await {
                Ok(reply) => {
                    let reply: Result<T, String> =
                        serde_json::from_str(&reply).cannot("understand the block daemon")?;
                    return reply.map_err(Error::Refused);
                }
                Err(error) => error,
            };
            // What ended this connection ended the others too.
            *self.idle.lock() = Default::default();
            tries += 1;
            if tries == TRIES {
                let log = self.config.dir.join(layout::LOG);
                return Err(error).cannot(format_args!("reach the block daemon (see {log:?})"));
            }
            sleep(PAUSE_STEP * tries).await;
        }
    }

    /// A future that waits for the present worker to end, which is at once if there is none. Its
    /// connection also tells the daemon that it is still wanted.
    pub async fn watch(&self) -> impl Future<Output = ()> + use<> {
        let connection = self.connect().await;
        async {
            if let Ok(mut connection) = connection {
                let _ = connection.fill_buf().await;
            }
        }
    }

    /// Asks a running daemon to exit, and waits until it has or has declined.
    pub async fn shut_down(&self) {
        if let Ok(connection) = self.connect().await
            && self.exchange(connection, &Request::Shutdown).await.is_err()
        {
            *self.idle.lock() = Default::default();
        }
    }

    async fn exchange(&self, mut connection: Connection, request: &Request) -> io::Result<String> {
        let mut line = serde_json::to_string(&Envelope { version: VERSION, request })?;
        line.push('\n');
        connection.write_all(line.as_bytes()).await?;
        line.clear();
        connection.read_line(&mut line).await?;
        if !line.ends_with('\n') {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        self.idle.lock()[lane(request)] = Some(connection);
        Ok(line)
    }

    async fn connect(&self) -> io::Result<Connection> {
        let (_folder, path) = layout::short_path(&self.config.dir, layout::SOCKET)?;
        Ok(BufReader::new(UnixStream::connect(path).await?))
    }

    /// The outer error is final. The inner one is worth another try: a daemon may be on its way
    /// out, or another client may be starting one.
    async fn connect_or_launch(&self) -> Result<io::Result<Connection>> {
        let _turn = self.launching.lock().await;
        if let Ok(connection) = self.connect().await {
            return Ok(Ok(connection));
        }
        let Config { program, dir, layers, .. } = &self.config;
        let mut launcher = Command::new(program);
        launcher.arg("blockd").arg("--dir").arg(dir).arg("--layers").arg(layers);
        let output = (launcher.stdin(Stdio::null()).process_group(0).output().await)
            .cannot(format_args!("run {}", program.display()))?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            return Err(Error::Start(format!("{} ({})", said.trim(), output.status)));
        }
        Ok(self.connect().await)
    }
}
