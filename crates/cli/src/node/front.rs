//! What `serve` listens on: plain HTTP, and TLS if it is asked for.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use coppice_api::Tls;
use tokio::net::{TcpListener, TcpSocket};

use super::files::write_line;
use super::settings::Settings;

/// Creates arrive in bursts of thousands.
const BACKLOG: u32 = 4096;

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}

pub fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    format!("http://{address}")
}

pub fn listen_with_tls(
    settings: &Settings,
    data_dir: &Path,
) -> Result<Option<(TcpListener, Option<Tls>)>> {
    let front = &settings.front;
    let (address, tls) = match (front.tls_listen, &front.tls_cert, &front.tls_key) {
        (None, None, None) => return Ok(None),
        (Some(address), Some(chain), Some(key)) => (address, read_tls(chain, key)?),
        (Some(address), None, None) => {
            // The key comes first, so a certificate never lacks its own.
            if !data_dir.join("ca.pem").exists() {
                let (certificate, key) = Tls::new_authority().map_err(|error| anyhow!(error))?;
                write_line(data_dir, "ca.key", key.trim())?;
                write_line(data_dir, "ca.pem", certificate.trim())?;
            }
            let domain = settings.domain().unwrap_or_default();
            let domain = domain.split(':').next().unwrap_or_default();
            let names = [
                domain,
                &format!("*.{domain}"),
                "localhost",
                "127.0.0.1",
                &address.ip().to_string(),
            ];
            tracing::info!("clients must trust {}", data_dir.join("ca.pem").display());
            let key = String::from_utf8(read(&data_dir.join("ca.key"))?)?;
            (address, usable(Tls::signed_by(&key, names.map(str::to_owned).into()))?)
        }
        _ => bail!("--tls-cert and --tls-key need each other, and --tls-listen"),
    };
    Ok(Some((listen(address)?, Some(tls))))
}

pub fn read_tls(chain: &Path, key: &Path) -> Result<Tls> {
    usable(Tls::from_pem(&read(chain)?, &read(key)?))
}

fn usable(tls: Result<Tls, Box<dyn std::error::Error + Send + Sync>>) -> Result<Tls> {
    tls.map_err(|error| anyhow!(error)).context("cannot set up TLS")
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}
