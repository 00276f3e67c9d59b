//! Asks the server for what the layer folder lacks.
//!
//! A read that meets a hole fails at once with what it wants, and so lets go of every lock. It is
//! tried again when the server has brought that. The daemon itself knows no repository or secret.

use std::{
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    thread,
    time::Duration,
};

use coppice_layers::{Error, Fetch, REPAIRS, Result, Wanted};

use crate::layout;

/// How often a waiting read looks whether anybody still needs it.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Deferred;

impl Fetch for Deferred {
    fn fetch(&self, wanted: Wanted) -> io::Result<()> {
        Err(match wanted {
            // The server makes layers' files before it attaches them, so waiting would not bring
            // one.
            Wanted::File(_) => io::ErrorKind::NotFound.into(),
            _ => io::Error::new(io::ErrorKind::WouldBlock, wanted),
        })
    }
}

/// The daemon's folder, where the server listens.
#[derive(Clone)]
pub struct Supplier(pub PathBuf);

impl Supplier {
    /// Runs `work` until it lacks nothing. `keep_waiting` is asked before each wait, and during it.
    pub fn with_fetches<T>(
        &self,
        keep_waiting: impl Fn() -> bool,
        mut work: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let (mut asked, mut repeats) = (Vec::new(), 0);
        loop {
            let error = match work() {
                Err(error) => error,
                done => return done,
            };
            let Some(wanted) = error.wanted() else { return Err(error) };
            // Each repair of a damaged chunk repeats two requests, a discard and a fill. Give up on
            // a chunk that stays damaged.
            repeats += u32::from(asked.contains(wanted));
            if repeats >= 2 * REPAIRS {
                return Err(error);
            }
            let failed = |source| Error::Io { action: format!("go on, since {wanted}"), source };
            self.ask(wanted, &keep_waiting).map_err(failed)?;
            asked.push(wanted.clone());
        }
    }

    /// The server limits its own tries. While there is none, a guest has nobody to answer either.
    fn ask(&self, wanted: &Wanted, keep_waiting: &dyn Fn() -> bool) -> io::Result<()> {
        while keep_waiting() {
            match self.exchange(wanted, keep_waiting) {
                Ok(answer) => return answer.map_err(io::Error::other),
                Err(_) => thread::sleep(POLL_INTERVAL),
            }
        }
        Err(io::Error::other("its disk was released"))
    }

    fn exchange(
        &self,
        wanted: &Wanted,
        keep_waiting: &dyn Fn() -> bool,
    ) -> io::Result<Result<(), String>> {
        let (_folder, path) = layout::short_path(&self.0, layout::SUPPLY)?;
        let mut stream = UnixStream::connect(path)?;
        stream.set_read_timeout(Some(POLL_INTERVAL))?;
        stream.write_all((serde_json::to_string(wanted)? + "\n").as_bytes())?;
        let (mut reader, mut line) = (BufReader::new(stream), Vec::new());
        while let Err(error) = reader.read_until(b'\n', &mut line) {
            if error.kind() != io::ErrorKind::WouldBlock || !keep_waiting() {
                return Err(error);
            }
        }
        Ok(serde_json::from_slice(&line)?)
    }
}
