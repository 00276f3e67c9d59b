//! A TCP proxy that adds 20 ms to each round trip, and carries 100 MB a second each way in all.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

const ONE_WAY: Duration = Duration::from_millis(10);
const NANOS_A_BYTE: u64 = 10;
const PIECE: usize = 128 << 10;
/// Pieces on their way in one connection: twice what fills the link.
const WINDOW: usize = 16;

struct Direction {
    free_at: Mutex<Instant>,
    bytes: AtomicU64,
}

pub struct Link {
    pub address: SocketAddr,
    down: Arc<Direction>,
    _task: JoinSet<()>,
}

impl Link {
    pub async fn to(server: SocketAddr) -> std::io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let new = |_| Arc::new(Direction { free_at: Instant::now().into(), bytes: 0.into() });
        let [up, down] = std::array::from_fn(new);
        let (address, counted, mut task) = (listener.local_addr()?, down.clone(), JoinSet::new());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let (up, down) = (up.clone(), down.clone());
                connections.spawn(async move {
                    // The handshake.
                    sleep(2 * ONE_WAY).await;
                    let server = TcpStream::connect(server).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    let (near, far) = (client.into_split(), server.into_split());
                    tokio::try_join!(up.carry(near.0, far.1), down.carry(far.0, near.1))
                });
            }
        });
        Ok(Self { address, down: counted, _task: task })
    }

    /// All that the server has sent.
    pub fn bytes(&self) -> u64 {
        self.down.bytes.load(Relaxed)
    }
}

impl Direction {
    async fn carry(&self, mut from: OwnedReadHalf, mut to: OwnedWriteHalf) -> std::io::Result<()> {
        let (sender, mut pieces) = mpsc::channel(WINDOW);
        let read = async move {
            loop {
                let mut piece = Vec::with_capacity(PIECE);
                let len = from.read_buf(&mut piece).await? as u64;
                self.bytes.fetch_add(len, Relaxed);
                let due = {
                    let mut free_at = self.free_at.lock();
                    *free_at =
                        Instant::now().max(*free_at) + Duration::from_nanos(len * NANOS_A_BYTE);
                    *free_at + ONE_WAY
                };
                if len == 0 || sender.send((due, piece)).await.is_err() {
                    return std::io::Result::Ok(());
                }
            }
        };
        let write = async {
            while let Some((due, piece)) = pieces.recv().await {
                sleep_until(due).await;
                to.write_all(&piece).await?;
            }
            to.shutdown().await
        };
        tokio::try_join!(read, write).map(drop)
    }
}
