//! The stream of one command's events to one client.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use coppice_protocol::envd::Empty;
use coppice_protocol::envd::connect::{encode, encode_end};
use coppice_protocol::envd::process::{Event, EventResponse};
use futures_util::stream::{self, StreamExt};
use tokio::time::{Instant, sleep_until};

use super::command::{Command, Cursor};
use crate::server::link::{Link, Receipt};
use crate::server::rpc::{Call, Frames, deadline_exceeded};

/// The position after the last event.
const FINISHED: u64 = u64::MAX;
/// How long the stream of `Start` waits for a command that its deadline killed.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Started the command, and shares its deadline.
    Starter,
    Follower,
}

struct Subscriber {
    command: Rc<Command>,
    role: Role,
    cursor: Rc<Cursor>,
    receipt: Rc<Receipt>,
    deadline: Option<Instant>,
    keepalive: Duration,
    done: bool,
}

/// Streams from where the previous stream was cut. Clients join what they had to what they get,
/// so a replay from the beginning would double it. If the previous stream was delivered to its
/// end, whoever asks again has none of it, and gets all that is kept.
pub fn subscribe(command: Rc<Command>, role: Role, call: &Call, link: &Rc<Link>) -> Frames {
    let previous = command.receipt.take().map(|receipt| receipt.confirmed());
    let position = previous.filter(|&position| position != FINISHED).unwrap_or(0);
    let receipt = link.receipt(position);
    let cursor = Rc::new(Cursor::new((position, Instant::now())));
    command.receipt.replace(Some(receipt.clone()));
    command.cursors.borrow_mut().retain(|cursor| cursor.strong_count() > 0);
    command.cursors.borrow_mut().push(Rc::downgrade(&cursor));

    let start = frame(Event::Start { pid: command.id() });
    let grace = if role == Role::Starter { GRACE } else { Duration::ZERO };
    let (deadline, keepalive) = (call.deadline.map(|deadline| deadline + grace), call.keepalive);
    let subscriber =
        Subscriber { command, role, cursor, receipt, deadline, keepalive, done: false };
    let rest = stream::unfold(subscriber, |mut subscriber| async move {
        if subscriber.done { None } else { Some((subscriber.next().await, subscriber)) }
    });
    stream::iter([start]).chain(rest).boxed_local()
}

fn frame(event: Event) -> Bytes {
    encode(&EventResponse { event })
}

impl Subscriber {
    async fn next(&mut self) -> Bytes {
        let ping = Instant::now() + self.keepalive;
        loop {
            let (now, end) = (Instant::now(), self.command.end());
            if end.is_none() && self.deadline.is_some_and(|deadline| deadline <= now) {
                self.done = true;
                return encode_end(Some(deadline_exceeded()));
            }
            if let Some(output) = self.output(now) {
                return output;
            }
            if let Some(end) = end {
                self.done = true;
                if self.role == Role::Starter && self.command.timed_out.get() {
                    return encode_end(Some(deadline_exceeded()));
                }
                self.receipt.sent(FINISHED);
                return [frame(Event::End(end)), encode_end(None)].concat().into();
            }
            if ping <= now {
                return frame(Event::Keepalive(Empty {}));
            }
            tokio::select! {
                () = self.command.changed.notified() => {}
                () = sleep_until(self.deadline.map_or(ping, |deadline| deadline.min(ping))) => {}
            }
        }
    }

    fn output(&self, now: Instant) -> Option<Bytes> {
        let (backlog, (position, _)) = (self.command.backlog.borrow(), self.cursor.get());
        let (output, position) = if position < backlog.start() {
            let lost = backlog.start() - position;
            let remark = format!("[coppice: {lost} bytes of output were dropped unread]\n");
            (self.command.remarks().output(remark.into()), backlog.start())
        } else {
            let (source, bytes) = backlog.read(position)?;
            (source.output(bytes.into()), position + bytes.len() as u64)
        };
        self.cursor.set((position, now));
        self.receipt.sent(position);
        self.command.changed.notify_waiters();
        Some(frame(Event::Data(output)))
    }
}

impl Drop for Subscriber {
    /// The command may be waiting for this subscriber.
    fn drop(&mut self) {
        self.command.changed.notify_waiters();
    }
}
