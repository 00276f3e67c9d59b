//! What the gateways of a node share, and how one is made.

use std::sync::Arc;

use coppice_model::traffic::{RULES, Tally, Traffic};
use coppice_model::{Egress, Error, Result, ids};
use coppice_net::Network;
use coppice_protocol::control::Trust;
use coppice_protocol::egress::{EgressProxy, ProxyTls, Rules};
use coppice_protocol::error_chain;
use coppice_protocol::records::Event;
use coppice_store::{DataDir, Store};
use rustls::pki_types::CertificateDer;
use tokio::sync::{OnceCell, Semaphore};

use crate::authority::Authority;
use crate::buffers::Buffers;
use crate::connection::WIDE_CONNECTIONS;
use crate::content::SmallBodies;
use crate::dial::Connectors;
use crate::gateway::Gateway;
use crate::packages::{AptSnapshot, Packages};
use crate::proxy::{self, Proxy};
use crate::recording::Recordings;
use crate::rules::{RuleSet, Template};
use crate::secrets::Secrets;

#[derive(Clone, Default)]
pub struct Config {
    /// Trusted for upstream servers, beside the host's CAs.
    pub authorities: Vec<CertificateDer<'static>>,
    pub apt_snapshots: Vec<AptSnapshot>,
    /// Absent on a node that runs no sandboxes.
    pub network: Option<Arc<Network>>,
}

/// A sandbox or a build, as its gateway knows it.
pub struct Client {
    pub owner: String,
    pub id: String,
    pub egress: Egress,
    pub traffic: Arc<Traffic>,
    pub tally: Tally,
    /// Told of each request.
    pub report: Box<dyn Fn(Event) + Send + Sync>,
}

pub struct Gateways {
    pub secrets: Secrets,
    pub recordings: Recordings,
    pub(crate) config: Config,
    pub(crate) store: Arc<Store>,
    pub(crate) packages: Packages,
    pub(crate) buffers: Buffers,
    pub(crate) small: SmallBodies,
    pub(crate) connectors: OnceCell<Connectors>,
    authority: OnceCell<Authority>,
}

/// Whether TLS is ended, and not only passed on.
pub(crate) fn inspects(egress: &Egress, traffic: &Traffic) -> bool {
    traffic.recording().is_some()
        || traffic.as_of.is_some()
        || egress.rules.len() + traffic.rules.len() > 0
}

impl Gateways {
    pub fn new(folder: &DataDir, store: &Arc<Store>, config: Config) -> Arc<Self> {
        let (packages, buffers, small, connectors, authority) = Default::default();
        let secrets = Secrets { store: store.clone(), keyring: store.keyring(folder) };
        let (recordings, store) = (Recordings { store: store.clone() }, store.clone());
        let this = Arc::new(Self {
            secrets,
            recordings,
            config,
            store,
            packages,
            buffers,
            small,
            connectors,
            authority,
        });
        // The node may have been given its repository since it made its key.
        let early = this.clone();
        this.store.tasks.until_closed(Box::pin(async move {
            while let Err(error) = early.secrets.keyring.publish().await {
                tracing::warn!(error = error_chain(&error), "other nodes cannot read secrets yet");
                tokio::time::sleep(std::time::Duration::from_secs(60)).await;
            }
        }));
        this
    }

    pub(crate) async fn authority(&self) -> Result<&Authority> {
        self.authority.get_or_try_init(|| Authority::open(&self.store.catalog)).await
    }

    /// Checks the rules and the proxy that a request has, and returns them as they are stored.
    pub async fn accept(&self, owner: &str, mut egress: Egress) -> Result<Egress> {
        let rules = RuleSet::new("network.rules", &egress.rules)?;
        let templates = rules.all().flat_map(|rule| &rule.headers).map(|(_, template)| template);
        for reference in templates.flat_map(Template::references).collect::<Vec<_>>() {
            self.secrets.value(owner, reference).await?;
        }
        let lower = |(host, rules): (String, _)| (coppice_net::canonical(host.trim()), rules);
        egress.rules = egress.rules.into_iter().map(lower).collect();
        let Some(given) = &mut egress.proxy else { return Ok(egress) };
        let Proxy { host, port, .. } = proxy::check_credentials(given).and(Proxy::new(given))?;
        if let Some(network) = &self.config.network
            && !network.can_reach(&host, port).await
        {
            return Err(Error::Invalid(format!(
                "network.egressProxy: {host} has no address, or only private ones that the node's \
                 operator has not opened with --open"
            )));
        }
        if let Some(password) = &mut given.password {
            *password = self.secrets.keyring.seal(owner, password).await?;
        }
        Ok(egress)
    }

    /// Checks what a request's metadata asks for, and begins its recording if it has one.
    pub async fn prepare(&self, owner: &str, traffic: &Traffic) -> Result<()> {
        if RuleSet::new(RULES, &traffic.rules)?.all().any(|rule| !rule.headers.is_empty()) {
            let why = format!("{RULES} can only allow and deny: set headers in network.rules");
            return Err(Error::Invalid(why));
        }
        self.recordings.prepare(owner, traffic).await
    }

    /// `None` for a client that needs none.
    pub fn gateway(
        self: &Arc<Self>,
        client: Client,
    ) -> Result<Option<Arc<dyn coppice_net::Gateway>>> {
        let Client { id, egress, traffic, .. } = &client;
        if egress.proxy.is_none() && !inspects(egress, traffic) {
            return Ok(None);
        }
        Ok(Some(Arc::new(Gateway {
            shared: self.clone(),
            sockets: Default::default(),
            wide: Semaphore::new(WIDE_CONNECTIONS),
            settings: ids::digest(
                serde_json::json!([id, egress.rules, egress.proxy, traffic]).to_string(),
            ),
            rules: RuleSet::new("network.rules", &egress.rules)?,
            labelled_rules: RuleSet::new(RULES, &traffic.rules)?,
            proxy: egress.proxy.as_deref().map(Proxy::new).transpose()?,
            client,
        })))
    }

    /// What the guest of such a client has to trust.
    pub async fn trust(&self, egress: &Egress, traffic: &Traffic) -> Result<Option<Trust>> {
        if !inspects(egress, traffic) {
            return Ok(None);
        }
        let certificate = self.authority().await?.certificate.clone();
        let has_old_indexes = traffic.as_of.is_some() || traffic.replay.is_some();
        Ok(Some(Trust { certificate, has_old_indexes }))
    }
}

/// The rules and the proxy as the API shows them: without anything that is a credential.
pub fn visible(egress: &Egress) -> (Option<Rules>, Option<EgressProxy>) {
    let mut rules = egress.rules.clone();
    for transform in rules.values_mut().flatten().filter_map(|rule| rule.transform.as_mut()) {
        transform.headers.retain(|_, value| !Template(value.clone()).is_random());
    }
    let proxy = egress.proxy.as_deref().cloned().map(|proxy| {
        let tls = proxy.tls.map(|tls| ProxyTls { ca_cert: None, ..tls });
        EgressProxy { password: None, tls, ..proxy }
    });
    ((!rules.is_empty()).then_some(rules), proxy)
}
