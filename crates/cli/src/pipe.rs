//! Blocking I/O, and streams made from it.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use bytes::Bytes;
use futures_util::Stream;
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::mpsc;

const CHUNK: usize = 256 << 10;

/// Waits even on a descriptor that is set not to block. Our standard streams are shared with the
/// program that started us, and Node.js, for one, sets its own so.
pub struct Blocking<T>(pub T);

impl<T: AsFd> Blocking<T> {
    fn when_ready(
        &mut self,
        event: PollFlags,
        mut attempt: impl FnMut(&mut T) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match attempt(&mut self.0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    poll(&mut [PollFd::new(&self.0, event)], None)?;
                }
                other => return other,
            }
        }
    }
}

impl<T: AsFd + Read> Read for Blocking<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, |from| from.read(buffer))
    }
}

impl<T: AsFd + Write> Write for Blocking<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, |to| to.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// What a producer wrote. If it fails, its error is the last item.
pub struct Pipe(mpsc::Receiver<io::Result<Bytes>>);

struct Writer(mpsc::Sender<io::Result<Bytes>>);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = Bytes::copy_from_slice(&bytes[..bytes.len().min(CHUNK)]);
        let length = chunk.len();
        self.0.blocking_send(Ok(chunk)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Pipe {
    /// Runs `produce` on a thread that nothing waits for, since a read of standard input cannot
    /// be cancelled. Its writes are gathered into chunks, until it flushes.
    pub fn from_writer(
        produce: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Self {
        let (sender, receiver) = mpsc::channel(4);
        std::thread::spawn(move || {
            let mut writer = io::BufWriter::with_capacity(CHUNK, Writer(sender));
            if let Err(error) = produce(&mut writer).and_then(|()| writer.flush()) {
                let _ = writer.into_parts().0.0.blocking_send(Err(error));
            }
        });
        Self(receiver)
    }

    /// Passes on each read at once.
    pub fn from_reader(mut reader: impl Read + Send + 'static) -> Self {
        Self::from_writer(move |writer| {
            let mut buffer = vec![0; CHUNK];
            loop {
                match reader.read(&mut buffer) {
                    Ok(0) => return Ok(()),
                    Ok(length) => writer.write_all(&buffer[..length])?,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
                writer.flush()?;
            }
        })
    }

    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        self.0.recv().await.transpose()
    }

    /// Splits into a request body, and a future to race the request against. That future reports
    /// the bytes sent so far, and ends only with the producer's error, which says more than the
    /// failed request would.
    pub fn into_body(
        mut self,
        mut progress: impl FnMut(u64),
    ) -> (coppice_client::Body, impl Future<Output = io::Error>) {
        let (sender, receiver) = mpsc::channel(1);
        let feed = async move {
            let mut sent = 0;
            loop {
                let chunk = match self.next().await {
                    Ok(chunk) => chunk,
                    Err(error) => return error,
                };
                sent += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
                let last = chunk.is_none();
                if sender.send(chunk).await.is_err() || last {
                    return std::future::pending().await;
                }
                progress(sent);
            }
        };
        (coppice_client::Body::wrap_stream(until_none(receiver)), feed)
    }
}

/// A sender that goes away without a `None` fails the stream, so that a body that was cut short
/// is never taken for a whole one.
fn until_none(mut chunks: mpsc::Receiver<Option<Bytes>>) -> impl Stream<Item = io::Result<Bytes>> {
    futures_util::stream::poll_fn(move |context| {
        chunks.poll_recv(context).map(|item| match item {
            Some(chunk) => chunk.map(Ok),
            None => Some(Err(io::ErrorKind::UnexpectedEof.into())),
        })
    })
}
