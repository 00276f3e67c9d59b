//! The egress gateway, beside a guest's direct way to an nginx on the host's own address.
//!
//! The client is curl in the guest, and its own times count, so that its start does not.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::Path;

use anyhow::{Result, ensure};
use coppice_model::ids;
use coppice_model::traffic::{RECORD, REPLAY, RULES};
use coppice_net::{Namespace, Opening};
use coppice_orchestrator::Config;
use coppice_protocol::api::{NewSandbox, Sandbox};
use coppice_protocol::templates::BASE;
use tempfile::TempDir;

use crate::programs::Nginx;
use crate::report::{Stages, columns, median};
use crate::subject::{command, from_template, labelled, stdout};
use crate::{Run, host};

const LARGE_MIB: u32 = 64;
/// An emulated guest decrypts a few MiB a second.
const LARGE_TLS_MIB: u32 = 16;
const SMALL_FILES: u32 = 100;
/// A kind of create gets warm VMs from its fourth.
const WARMING_ROUNDS: u32 = 4;
const RECORDING: &str = "bench";

pub(crate) struct Site {
    _nginx: Nginx,
    _folder: TempDir,
    certificate: String,
    plain: SocketAddr,
    tls: SocketAddr,
}

impl Site {
    /// Also has the node of `config` open it to guests, and trust it.
    pub(crate) async fn start(scratch: &Path, config: &mut Config) -> Result<Self> {
        // This sends nothing. It only has the kernel choose the host's address.
        let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        let address = probe.connect((Ipv4Addr::new(192, 0, 2, 1), 9)).and(probe.local_addr())?.ip();
        let listeners = [TcpListener::bind((address, 0))?, TcpListener::bind((address, 0))?];
        let (plain, tls) = (listeners[0].local_addr()?, listeners[1].local_addr()?);
        drop(listeners);
        let (folder, made) = (
            tempfile::tempdir_in(scratch)?,
            rcgen::generate_simple_self_signed([address.to_string()])?,
        );
        let (root, certificate) = (folder.path(), made.cert.pem());
        std::fs::write(root.join("site.pem"), &certificate)?;
        std::fs::write(root.join("site.key"), made.signing_key.serialize_pem())?;
        std::fs::create_dir(root.join("www"))?;
        let sizes = [("http".into(), LARGE_MIB << 8), ("https".into(), LARGE_TLS_MIB << 8)];
        for (name, blocks) in (0..SMALL_FILES).map(|number| (number.to_string(), 1)).chain(sizes) {
            let content: Vec<_> = (0..blocks).map(|_| ids::random_bytes::<4096>()).collect();
            std::fs::write(root.join("www").join(name), content.as_flattened())?;
        }
        let at = root.display();
        let serves = format!(
            "server {{ listen {plain}; listen {tls} ssl; root \"{at}/www\"; sendfile on; ssl_protocols TLSv1.3; \
             ssl_certificate \"{at}/site.pem\"; ssl_certificate_key \"{at}/site.key\"; }}"
        );
        let own = Namespace::from_fd(std::fs::File::open("/proc/self/ns/net")?.into());
        let nginx = Nginx::start(&own, &root.join("nginx"), "1", &serves, plain).await?;
        config.egress.authorities.push(made.cert.der().clone());
        let openings = [plain, tls].map(|it| Opening::Port(address.to_string(), it.port()));
        config.network.iter_mut().for_each(|network| network.open.extend(openings.clone()));
        Ok(Self { _nginx: nginx, _folder: folder, certificate, plain, tls })
    }
}

fn with(key: &str, value: &str) -> NewSandbox {
    labelled(from_template(BASE), key, value)
}

impl Run<'_> {
    /// The milliseconds that curl took for all of `urls`, on one connection.
    async fn download(&self, sandbox: &Sandbox, urls: &str) -> Result<f64> {
        let script = format!(
            "curl -sSf --http1.1 --cacert site.pem -w '%{{stderr}}%{{time_total}}\\n' '{urls}' 2>&1 >/dev/null"
        );
        host::settle().await?;
        let said = stdout(
            self.coppice.send(sandbox, command(&sandbox.envd_access_token, &script)?).await?,
        )
        .await?;
        Ok(said.lines().map(str::parse::<f64>).sum::<Result<f64, _>>()? * 1e3)
    }

    async fn downloader(&self, site: &Site, new: NewSandbox) -> Result<Sandbox> {
        let sandbox = self.coppice.create_as(new).await?;
        self.coppice.write(&sandbox, "site.pem", site.certificate.clone().into()).await?;
        // Reading a bundle takes an emulated curl a while, so every guest gets one of the same size.
        let bundle = "cat /etc/ssl/certs/ca-certificates.crt >> site.pem";
        self.coppice.run(&sandbox, bundle).await.map(|()| sandbox)
    }

    pub(crate) async fn egress(&mut self, site: &Site) -> Result<()> {
        let (plain, tls) =
            (format!("http://{}/http", site.plain), format!("https://{}/https", site.tls));
        let small = format!("http://{}/[0-{}]", site.plain, SMALL_FILES - 1);
        let recorder = self.downloader(site, with(RECORD, RECORDING)).await?;
        let direct = self.downloader(site, from_template(BASE)).await?;
        // A rule for another host is enough to have every request pass the gateway.
        let live = self.downloader(site, with(RULES, r#"{"other.test": []}"#)).await?;
        let replay = self.downloader(site, with(REPLAY, RECORDING)).await?;
        for (urls, mib, names) in [
            (&plain, LARGE_MIB, ["a download through the gateway", "recording it", "its replay"]),
            (
                &tls,
                LARGE_TLS_MIB,
                [
                    "a download in TLS through the gateway",
                    "recording it in TLS",
                    "its replay in TLS",
                ],
            ),
            (&small, 0, ["100 small files through the gateway", "recording those", "their replay"]),
        ] {
            let (recorded, mut rows) = (self.download(&recorder, urls).await?, Vec::new());
            for round in 0..=self.options.rounds {
                let mut row = [0.0; 3];
                for (time, sandbox) in row.iter_mut().zip([&direct, &live, &replay]) {
                    *time = self.download(sandbox, urls).await?;
                }
                // The first round warms the guests up.
                rows.extend((round > 0).then_some(row));
            }
            let [nginx, through, replayed] = columns(&rows);
            if mib == 0 {
                self.report.add(names[0], "ms", &through).against("the direct way", &nginx);
            } else {
                let rates = |times: &[f64]| {
                    times.iter().map(|ms| f64::from(mib) * 1e3 / ms).collect::<Vec<_>>()
                };
                let measure = self.report.add(names[0], "MiB/s", &rates(&through));
                measure
                    .against("the direct way", &rates(&nginx))
                    .at_least(0.8 * median(&rates(&nginx)));
            }
            self.report.add(names[1], "ms", &[recorded]).against("the direct way", &nginx);
            self.report.add(names[2], "ms", &replayed).against("nginx", &nginx).within(1.25);
        }
        let listed = self.coppice.client.report(&live.sandbox_id).await?.requests.len();
        ensure!(listed > SMALL_FILES as usize, "the requests did not pass the gateway");
        self.coppice.tidy().await?;
        Ok(self.coppice.client.remove_recording(RECORDING).await?)
    }

    pub(crate) async fn egress_create(&mut self) -> Result<()> {
        // A create reads none of a recording's requests, so an empty one will do.
        self.coppice.kill(&self.coppice.create_as(with(RECORD, RECORDING)).await?).await?;
        let (mut rows, mut stages) = (Vec::new(), [(); 2].map(|()| Stages::default()));
        for round in 0..WARMING_ROUNDS + self.options.rounds {
            let mut row = [0.0; 4];
            for (index, new) in
                [with(REPLAY, RECORDING), from_template(BASE)].into_iter().enumerate()
            {
                self.served.await_pools().await?;
                let work = async {
                    let (created, sandbox) = crate::timed(self.coppice.create_as(new)).await?;
                    self.coppice.run(&sandbox, "true").await.map(|()| (created, sandbox))
                };
                let (time, (created, sandbox)) = self.staged(&mut stages[index], work).await?;
                (row[index], row[index + 2]) = (created, time);
                self.coppice.kill(&sandbox).await?;
            }
            rows.push(row);
            if round < WARMING_ROUNDS {
                (rows, stages) = Default::default();
            }
        }
        let [with, without, used_with, used_without] = columns(&rows);
        self.report
            .add("create with a recording", "ms", &with)
            .staged(&stages[0])
            .against("one without", &without)
            .within(1.1);
        self.report
            .add("the same and a command", "ms", &used_with)
            .against("one without", &used_without)
            .within(1.1);
        Ok(self.coppice.client.remove_recording(RECORDING).await?)
    }
}
