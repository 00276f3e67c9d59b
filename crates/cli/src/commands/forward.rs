//! `port-forward`.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_client::Client;
use coppice_cluster::Socket;
use tokio::net::TcpListener;

use super::Action;
use crate::{exit, output};

/// A local client whose host answers nothing for this long has gone.
const PEER_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Forward {
    /// The sandbox
    id: String,
    /// Its port, after the local one if that differs. A local 0 takes any that is free
    #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: Vec<(u16, u16)>,
    /// Where to listen
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    match (local.parse(), remote.parse()) {
        (Ok(local), Ok(remote @ 1..)) => Ok((local, remote)),
        _ => Err("expected PORT or LOCAL:PORT"),
    }
}

impl Action for Forward {
    async fn run(self, client: &Client) -> Result<()> {
        client.sandbox(&self.id).await?;
        let mut forwards = Vec::new();
        for (local, remote) in self.ports {
            let listener = TcpListener::bind((self.address, local)).await;
            let listener = listener.with_context(|| format!("cannot listen on port {local}"))?;
            output::print(format!("Forwarding {} to port {remote}\n", listener.local_addr()?))
                .await?;
            forwards.push(forward(listener, client, &self.id, remote));
        }
        futures_util::future::try_join_all(forwards).await.map(drop)
    }
}

async fn forward(listener: TcpListener, client: &Client, id: &str, port: u16) -> Result<()> {
    loop {
        let mut local = Socket::new(listener.accept().await?.0, PEER_TIMEOUT);
        let (client, id) = (client.clone(), id.to_owned());
        tokio::spawn(async move {
            match client.tunnel(&id, port).await {
                // Either side may end it abruptly, which resets the other.
                Ok(mut remote) => {
                    drop(tokio::io::copy_bidirectional(&mut local, &mut remote).await)
                }
                Err(error) => exit::print_error(&error.into()),
            }
        });
    }
}
