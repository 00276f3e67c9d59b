//! A fake guest: four numbers in memory, which a flush copies to its disks, and an envd that reads
//! and writes them. It lives on its host, and so outlasts the server that started it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use coppice_layers::LayerId;
use coppice_machine::{Duplex, Ports};
use coppice_protocol::control::{REST_ROUTE, SYNC_ROUTE};
use http_body_util::Empty;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::world::Process;

/// Followed by a slot's number, and answered once a new number is in that slot.
pub const WRITE_ROUTE: &str = "/write/";
/// If a guest has a drive, this slot is on that.
pub const VOLUME_SLOT: usize = 3;

pub type Content = [u64; 4];

pub struct Guest {
    pub name: String,
    pub sandbox: String,
    pub exited: CancellationToken,
    pub state: Mutex<GuestState>,
}

pub struct GuestState {
    /// The server that started or adopted it.
    pub server: Arc<Process>,
    /// What its programs see, and the slots of that which no recorded capture has.
    pub memory: Content,
    pub dirty: [bool; 4],
    /// What it has flushed, and the slots of that which are in no sealed layer.
    pub disk: Content,
    pub unsealed: [bool; 4],
    /// The sealed layers of its root disk, and of its drive.
    pub stacks: Vec<Vec<LayerId>>,
    pub is_paused: bool,
    pub is_frozen: bool,
}

impl Guest {
    pub fn runs(&self) -> bool {
        let state = self.state.lock();
        !state.is_paused && !state.is_frozen && !self.exited.is_cancelled()
    }

    async fn answer(&self, path: &str) -> io::Result<()> {
        while !self.runs() {
            if self.exited.is_cancelled() {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        let mut state = self.state.lock();
        let GuestState { server, memory, dirty, disk, unsealed, .. } = &mut *state;
        if matches!(path, SYNC_ROUTE | REST_ROUTE) {
            (0..4).for_each(|slot| unsealed[slot] |= disk[slot] != memory[slot]);
            *disk = *memory;
        } else if let Some(slot) = path.strip_prefix(WRITE_ROUTE).filter(|_| !server.is_dead()) {
            let slot: usize = slot.parse().unwrap();
            (memory[slot], dirty[slot]) = (server.world.write(&self.sandbox, *memory, slot), true);
        }
        Ok(())
    }
}

pub struct Envd(pub Arc<Guest>);

#[async_trait]
impl Ports for Envd {
    async fn connect(&self, _: u16) -> io::Result<Box<dyn Duplex>> {
        let ((near, far), guest) = (tokio::io::duplex(4096), self.0.clone());
        let answer = service_fn(move |request: Request<_>| {
            let guest = guest.clone();
            async move {
                guest
                    .answer(request.uri().path())
                    .await
                    .map(|()| Response::new(Empty::<Bytes>::new()))
            }
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(far), answer));
        Ok(Box::new(near))
    }
}
