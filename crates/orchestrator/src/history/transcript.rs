//! Follows a command's stream as the proxy passes it on, for a sandbox that keeps turns or output.

use std::collections::VecDeque;
use std::sync::Arc;

use coppice_protocol::envd::connect::{Decoder, Frame};
use coppice_protocol::envd::process::{self, EventResponse};
use coppice_protocol::records::{Event, Output};
use tracing::Span;

use super::Watch;
use crate::request::{Command, Request};
use crate::services::Services;
use crate::table::Status;

/// How much of the beginning of each of a command's streams is kept, and how much of its end.
const KEPT: usize = 16 << 10;

#[derive(Default)]
struct Ends {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    bytes: usize,
}

impl Ends {
    fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(KEPT - self.head.len()));
        self.head.extend(head);
        self.tail.extend(rest);
        self.tail.drain(..self.tail.len().saturating_sub(KEPT));
        self.bytes += bytes.len();
    }

    fn kept(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    fn text(self) -> String {
        String::from_utf8_lossy(&[self.head, self.tail.into()].concat()).into()
    }
}

/// What it has seen is recorded when the command ends, or else when it is dropped.
pub struct Transcript {
    services: Arc<Services>,
    watch: Arc<Watch>,
    sandbox: String,
    turn: Option<u32>,
    /// Absent once the stream has ended, or has made no sense.
    decoder: Option<Decoder>,
    pid: Option<u32>,
    output: Option<[Ends; 2]>,
}

impl Transcript {
    pub(crate) fn new(services: &Arc<Services>, status: &Status, turn: Option<u32>) -> Self {
        Self {
            services: services.clone(),
            watch: status.watch.clone(),
            sandbox: status.record.id.clone(),
            turn,
            decoder: Some(Decoder::default()),
            pid: None,
            output: status.record.policy.keeps_output.then(Default::default),
        }
    }

    /// Takes the next bytes of the stream, before its client does. So the capture of a turn is in
    /// the sandbox's queue ahead of all that the client asks next.
    pub fn push(&mut self, bytes: &[u8]) {
        let Some(mut decoder) = self.decoder.take() else { return };
        decoder.push(bytes);
        loop {
            match decoder.pop() {
                Ok(None) => return self.decoder = Some(decoder),
                Ok(Some(Frame::Message(EventResponse { event }))) => self.take(event),
                Ok(Some(Frame::End(_))) | Err(_) => return,
            }
        }
    }

    fn take(&mut self, event: process::Event) {
        use process::Output::{Pty, Stderr, Stdout};
        match (event, &mut self.output) {
            (process::Event::Start { pid }, _) => self.pid = Some(pid),
            (process::Event::Data(Stdout(bytes) | Pty(bytes)), Some([ends, _]))
            | (process::Event::Data(Stderr(bytes)), Some([_, ends])) => ends.push(&bytes),
            (process::Event::End(_), _) => {
                self.record();
                self.take_turn_end().into_iter().for_each(|end| end());
            }
            _ => {}
        }
    }

    /// What asks for the capture of its turn.
    fn take_turn_end(&mut self) -> Option<Box<dyn FnOnce() + Send>> {
        let (turn, services, sandbox) =
            (self.turn.take()?, Arc::downgrade(&self.services), self.sandbox.clone());
        Some(Box::new(move || {
            let request = Request::Run(Command::EndTurn(turn), tokio::sync::oneshot::channel().0);
            if let Some(services) = services.upgrade() {
                services.table.send(&sandbox, Box::new((request, Span::none())));
            }
        }))
    }

    fn record(&mut self) {
        let Some(pid) = self.pid.take() else { return };
        let output = self.output.take().map(|[out, err]| {
            let (bytes, kept) = (out.bytes + err.bytes, out.kept() + err.kept());
            match self.watch.has_room_for_output(kept) {
                true => Output {
                    stdout: out.text(),
                    stderr: err.text(),
                    omitted_bytes: (bytes - kept) as u64,
                },
                false => Output {
                    stdout: String::new(),
                    stderr: String::new(),
                    omitted_bytes: bytes as u64,
                },
            }
        });
        self.watch.note_transcript(Event::Transcript { pid, turn: self.turn, output });
    }
}

impl Drop for Transcript {
    /// If its client has left, as at a time limit, only the guest can tell when the command ends.
    fn drop(&mut self) {
        let pid = self.pid;
        self.record();
        if let Some((pid, end)) = pid.zip(self.take_turn_end()) {
            self.watch.after_command(pid, end);
        }
    }
}
