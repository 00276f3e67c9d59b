//! Carries the connections of a local port to a sandbox's.

use std::convert::Infallible;
use std::io;

use tokio::net::TcpListener;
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
                // Its peer may be on another host, and die.
                let _ = rustix::net::sockopt::set_socket_keepalive(&local, true);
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
