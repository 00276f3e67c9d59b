//! The stream of one command's events to one client.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use coppice_protocol::envd::Empty;
use coppice_protocol::envd::connect::{encode, encode_end};
use coppice_protocol::envd::process::{Event, EventResponse};
use futures_util::stream::{self, StreamExt};
use tokio::time::{Instant, sleep_until};

use super::backlog::CHUNK;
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
    /// A remark on missing output that is yet to be sent.
    remark: Option<String>,
    /// The last such remark, which the end repeats as its error.
    gap: Option<String>,
    done: bool,
}

/// Streams from where the previous stream was cut. Clients join what they had to what they get,
/// so a replay from the beginning would double it. If the previous stream was delivered to its
/// end, whoever asks again has none of it, and gets all that is kept.
pub fn subscribe(command: Rc<Command>, role: Role, call: &Call, link: &Rc<Link>) -> Frames {
    let previous = command.receipt.take().map(|receipt| receipt.confirmed());
    let position = previous.filter(|&position| position != FINISHED).unwrap_or(0);
    let receipt = link.receipt(position);
    let cursor = Rc::new(Cursor::new(position));
    command.receipt.replace(Some(receipt.clone()));
    command.cursors.borrow_mut().retain(|cursor| cursor.strong_count() > 0);
    command.cursors.borrow_mut().push(Rc::downgrade(&cursor));

    let start = frame(Event::Start { pid: command.id() });
    let grace = if role == Role::Starter { GRACE } else { Duration::ZERO };
    let (deadline, keepalive) = (call.deadline.map(|deadline| deadline + grace), call.keepalive);
    // What the guest had sent was then still in the buffers of the node and of the client.
    let remark = command.broke_behind.take().then(|| {
        "output may be missing: the previous stream broke while its reader was behind".into()
    });
    let (gap, done) = (None, false);
    let subscriber =
        Subscriber { command, role, cursor, receipt, deadline, keepalive, remark, gap, done };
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
            if let Some(output) = self.output() {
                return output;
            }
            if let Some(mut end) = end {
                self.done = true;
                if self.role == Role::Starter && self.command.timed_out.get() {
                    return encode_end(Some(deadline_exceeded()));
                }
                end.error = end.error.or(self.gap.take());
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

    fn output(&mut self) -> Option<Bytes> {
        let (backlog, position) = (self.command.backlog.borrow(), self.cursor.get());
        // Only output from before this subscriber came can have been dropped.
        if let Some(lost @ 1..) = backlog.start().checked_sub(position) {
            self.remark = Some(format!("{lost} bytes of output were dropped unread"));
        }
        let (output, position) = if let Some(remark) = self.remark.take() {
            let line = format!("[coppice: {remark}]\n");
            self.gap = Some(remark);
            (self.command.remarks().output(line.into()), position.max(backlog.start()))
        } else {
            let (source, bytes) = backlog.read(position)?;
            (source.output(bytes.into()), position + bytes.len() as u64)
        };
        self.cursor.set(position);
        self.receipt.sent(position);
        self.command.changed.notify_waiters();
        Some(frame(Event::Data(output)))
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        let waiting = self.command.backlog.borrow().end() - self.cursor.get();
        self.command.broke_behind.set(waiting > CHUNK as u64);
        // The command may be waiting for this subscriber.
        self.command.changed.notify_waiters();
    }
}
