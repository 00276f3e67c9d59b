//! `port-forward`.

use std::net::IpAddr;

use anyhow::{Context, Result};
use coppice_client::Client;
use tokio::net::TcpListener;

use super::Action;
use crate::{exit, output};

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
            let report = |error: coppice_client::Error| exit::print_error(&error.into());
            forwards.push(client.forward(listener, (&self.id, remote), report));
        }
        futures_util::future::try_join_all(forwards).await?;
        Ok(())
    }
}
