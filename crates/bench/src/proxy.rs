//! What the proxy adds to a command, and how much it carries beside nginx.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use coppice_net::Namespace;
use coppice_protocol::api::{SANDBOX_ID_HEADER, SANDBOX_PORT_HEADER};
use coppice_protocol::control::GUEST;
use coppice_protocol::envd;
use tokio::process::Command;

use crate::programs::Nginx;
use crate::subject::{self, succeeded};
use crate::{Run, host, timed};

/// The difference is far smaller than the spread of a command's time in emulation.
const PAIRS_FOR_A_ROUND: u32 = 100;
const UPSTREAM: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(GUEST), 8080);
const LARGE_MIB: usize = 16;
const LOAD_TIME: &str = "2s";

impl Run<'_> {
    pub(crate) async fn proxied_command(&mut self) -> Result<()> {
        let sandbox = self.coppice.used().await?;
        let link =
            self.node.sandboxes.status(&sandbox.sandbox_id).ok().and_then(|status| status.link);
        let link = link.context("the sandbox has no VM")?;
        let request = || subject::program(&sandbox.envd_access_token, "/bin/true", &[]);
        let through = async || succeeded(self.coppice.send(&sandbox, request()?).await?).await;
        let straight = async || succeeded(link.send(envd::PORT, request()?).await?).await;
        let (mut proxied, mut direct) = (Vec::new(), Vec::new());
        host::settle().await?;
        for pair in 0..self.options.rounds * PAIRS_FOR_A_ROUND {
            // Each goes first half of the time.
            for is_proxied in [pair % 2 == 0, pair % 2 == 1] {
                match is_proxied {
                    true => proxied.push(timed(through()).await?.0),
                    false => direct.push(timed(straight()).await?.0),
                }
            }
        }
        let added: Vec<_> = proxied.iter().zip(&direct).map(|(a, b)| a - b).collect();
        self.report
            .add("program through the proxy", "ms", &proxied)
            .against("straight to envd", &direct);
        self.report.add("added by the proxy", "ms", &added).at_most(0.5);
        self.coppice.tidy().await
    }

    /// A guest would be slower than either proxy. So the upstream is an nginx on the host, which
    /// takes the guest's address in a real sandbox's namespace.
    pub(crate) async fn against_nginx(&mut self) -> Result<()> {
        let sandbox = self.coppice.create().await?;
        let vmm = self.node.sandboxes.status(&sandbox.sandbox_id)?.meter.context("it has no VM")?.0;
        let inside = Namespace::from_fd(
            std::fs::File::open(format!("/proc/{}/ns/net", vmm.as_raw_pid()))?.into(),
        );
        for arguments in ["link set lo up".to_owned(), format!("address add {GUEST}/32 dev lo")] {
            let mut ip = inside.enter(|| Command::new("ip").args(arguments.split(' ')).spawn())?;
            ensure!(ip.wait().await?.success(), "`ip {arguments}` failed");
        }
        let folder = tempfile::tempdir_in(self.scratch)?;
        std::fs::write(folder.path().join("large"), vec![b'x'; LARGE_MIB << 20])?;
        let root = folder.path().display();
        let serves = format!(
            "server {{ listen {UPSTREAM}; root \"{root}\"; sendfile on; location = /small {{ return 200 ok; }} }}"
        );
        let _upstream =
            Nginx::start(&inside, &folder.path().join("upstream"), "1", &serves, UPSTREAM).await?;
        let front = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), 8081);
        // As it is tuned for this job: no file is written, and connections are kept.
        let relays = format!(
            "upstream guest {{ server {UPSTREAM}; keepalive 64; keepalive_requests 1000000000; }} \
             server {{ listen {front} reuseport; location / {{ proxy_pass http://guest; proxy_http_version 1.1; \
             proxy_set_header Connection ''; proxy_buffering off; proxy_buffer_size 128k; \
             proxy_buffers 4 128k; }} }}"
        );
        let _front =
            Nginx::start(&inside, &folder.path().join("front"), "auto", &relays, front).await?;

        let headers = [
            format!("{SANDBOX_ID_HEADER}: {}", sandbox.sandbox_id),
            format!("{SANDBOX_PORT_HEADER}: {}", UPSTREAM.port()),
        ];
        for (name, unit, path, connections) in
            [("proxied requests", "/s", "small", "32"), ("proxied bytes", "MiB/s", "large", "4")]
        {
            let (mut coppice, mut nginx) = (Vec::new(), Vec::new());
            for _ in 0..self.options.rounds {
                let url = format!("{}/{path}", self.coppice.client.url());
                let (requests, mib) = load(None, &url, &headers, connections).await?;
                coppice.push(if path == "small" { requests } else { mib });
                let url = format!("http://{front}/{path}");
                let (requests, mib) = load(Some(&inside), &url, &headers, connections).await?;
                nginx.push(if path == "small" { requests } else { mib });
            }
            let measure = self.report.add(name, unit, &coppice).against("nginx", &nginx);
            measure.at_least(crate::report::median(&nginx));
        }
        self.coppice.tidy().await
    }
}

/// The requests and the MiB a second that `wrk` gets.
async fn load(
    inside: Option<&Namespace>,
    url: &str,
    headers: &[String],
    connections: &str,
) -> Result<(f64, f64)> {
    let mut wrk = Command::new("wrk");
    wrk.args(["-t", "1", "-c", connections, "-d", LOAD_TIME, "--timeout", "1m", url]);
    wrk.args(headers.iter().flat_map(|header| ["-H", header])).stdout(Stdio::piped());
    let wrk = match inside {
        Some(inside) => inside.enter(|| wrk.spawn())?,
        None => wrk.spawn()?,
    };
    let said = String::from_utf8(wrk.wait_with_output().await?.stdout)?;
    rates(&said).with_context(|| format!("wrk met errors, or gave no figures: {said}"))
}

fn rates(said: &str) -> Option<(f64, f64)> {
    let field = |name| Some(said.lines().find_map(|line| line.trim().strip_prefix(name))?.trim());
    if field("Non-2xx").or(field("Socket errors")).is_some() {
        return None;
    }
    let transfer = field("Transfer/sec:")?;
    let (number, unit) = transfer.split_at(transfer.find(char::is_alphabetic)?);
    let (_, power) =
        [("B", -2), ("KB", -1), ("MB", 0), ("GB", 1)].into_iter().find(|it| it.0 == unit)?;
    Some((field("Requests/sec:")?.parse().ok()?, number.parse::<f64>().ok()? * 1024f64.powi(power)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_run_of_wrk_that_met_errors_has_no_rates() {
        let said = "Requests/sec:  100.50\nTransfer/sec:      1.50GB\n";
        assert_eq!(super::rates(said), Some((100.5, 1536.0)));
        assert_eq!(super::rates(&format!("  Non-2xx or 3xx responses: 1\n{said}")), None);
    }
}
