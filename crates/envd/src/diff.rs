//! Compares two disks for the node, as [`coppice_protocol::diff`] describes it.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;

use coppice_diff::{Error, Host, STACK_BYTES};
use coppice_protocol::control::GUEST;
use coppice_protocol::diff::{BLOCK, Difference, Message, Side};

use crate::{Step, warn};

/// Returns the port. The work has a thread and a connection of its own, since it waits for each
/// answer of the node.
pub fn listen() -> io::Result<u16> {
    let listener = TcpListener::bind((GUEST, 0))?;
    let port = listener.local_addr()?.port();
    let work =
        move || warn(listener.accept().and_then(|it| serve(&it.0)).step("compare two disks"));
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map(|_| port)
}

struct Node<'a> {
    from: RefCell<BufReader<&'a TcpStream>>,
    to: RefCell<BufWriter<&'a TcpStream>>,
}

fn serve(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (from, to) = (BufReader::new(stream), BufWriter::with_capacity(64 << 10, stream));
    let (node, mut job) = (Node { from: from.into(), to: to.into() }, String::new());
    node.from.borrow_mut().read_line(&mut job)?;
    node.send(&match coppice_diff::compare(&node, serde_json::from_str(&job)?) {
        Ok(()) => Message::Done,
        Err(Error::Refused(why)) => Message::Refused(why),
        Err(Error::Unreadable(side, why)) => Message::Unreadable(side, why),
        Err(Error::Host(error)) => return Err(error),
    })?;
    node.to.into_inner().flush()
}

impl Node<'_> {
    fn send(&self, message: &Message) -> io::Result<()> {
        let to = &mut *self.to.borrow_mut();
        serde_json::to_writer(&mut *to, message)?;
        to.write_all(b"\n")
    }
}

impl Host for Node<'_> {
    fn read(&self, blocks: Vec<(Side, Range<u64>)>) -> io::Result<Vec<u8>> {
        let count: u64 = blocks.iter().map(|(_, range)| range.end - range.start).sum();
        self.send(&Message::Read(blocks))?;
        self.to.borrow_mut().flush()?;
        let mut bytes = vec![0; usize::try_from(count * BLOCK).map_err(io::Error::other)?];
        self.from.borrow_mut().read_exact(&mut bytes).map(|()| bytes)
    }

    fn found(&self, difference: Difference) -> io::Result<()> {
        self.send(&Message::Found(difference.into()))
    }
}
