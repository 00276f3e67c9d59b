//! Carries the connections of a local port to a sandbox's.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::{Client, Error};

impl Client {
    /// `report` is told why a connection could not be carried. Dropping the future ends them all.
    pub async fn forward(
        &self,
        listener: TcpListener,
        (id, port): (&str, u16),
        report: fn(Error),
    ) -> io::Result<Infallible> {
        let mut connections = JoinSet::new();
        loop {
            let (mut local, _) = listener.accept().await?;
            while connections.try_join_next().is_some() {}
            let (client, id) = (self.clone(), id.to_owned());
            connections.spawn(async move {
                let _ = end_when_silent(&local);
                let _ = local.set_nodelay(true);
                let is_whole = match client.tunnel(&id, port).await {
                    Ok(mut remote) => {
                        tokio::io::copy_bidirectional(&mut local, &mut remote).await.is_ok()
                    }
                    Err(error) => {
                        report(error);
                        false
                    }
                };
                // A stream that broke off must not look whole.
                if !is_whole {
                    let _ = local.set_zero_linger();
                }
            });
        }
    }
}

/// A peer on another host may die without a word. Its connection ends after two minutes.
fn end_when_silent(stream: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(10))?;
    sockopt::set_tcp_keepcnt(stream, 6)
}
