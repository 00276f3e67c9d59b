//! The CA that guests trust, and the certificates that it gives the hosts which they ask for.
//!
//! It is in the catalog, so a program that has read it goes on trusting it on any node.

use std::collections::HashMap;
use std::sync::Arc;

use coppice_catalog::Catalog;
use coppice_model::traffic::AUTHORITY_SETTING;
use coppice_model::{Context, Result};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SerialNumber,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

/// How many hosts' certificates stay at hand.
const KEPT: usize = 4096;

pub(crate) struct Authority {
    /// In PEM.
    pub(crate) certificate: String,
    issuer: Issuer<'static, KeyPair>,
    /// Of every certificate that this process issues.
    key: KeyPair,
    issued: Mutex<HashMap<(String, bool), Arc<ServerConfig>>>,
}

/// A stored CA signs under this name, so it must not change.
fn own_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Coppice egress gateway CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

impl Authority {
    pub(crate) async fn open(catalog: &Catalog) -> Result<Self> {
        const STEP: &str = "make the egress gateway's CA";
        let key = KeyPair::generate().step(STEP)?;
        let new = own_params().self_signed(&key).step(STEP)?.pem();
        let new = serde_json::json!([new, key.serialize_pem()]).to_string();
        let stored = catalog.setting_or(AUTHORITY_SETTING, &new).await?;
        let (certificate, key): (String, String) = serde_json::from_str(&stored).step(STEP)?;
        let issuer = Issuer::new(own_params(), KeyPair::from_pem(&key).step(STEP)?);
        Ok(Self {
            certificate,
            issuer,
            key: KeyPair::generate().step(STEP)?,
            issued: Mutex::default(),
        })
    }

    /// What answers as `host`, a name or an address. Its certificate is valid at any date, since a
    /// guest may set its clock as it likes.
    pub(crate) fn server(&self, host: &str, offers_http: bool) -> Result<Arc<ServerConfig>> {
        const STEP: &str = "issue a certificate";
        let entry = (host.to_owned(), offers_http);
        if let Some(config) = self.issued.lock().get(&entry) {
            return Ok(config.clone());
        }
        let mut params = CertificateParams::new([host.to_owned()]).step(STEP)?;
        params.distinguished_name.push(DnType::CommonName, format!("{host:.64}"));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        // It would otherwise follow from the key, and some clients refuse two of one number.
        params.serial_number =
            Some(SerialNumber::from_slice(&coppice_model::ids::random_bytes::<16>()));
        let chain = vec![params.signed_by(&self.key, &self.issuer).step(STEP)?.into()];
        let config = ServerConfig::builder_with_provider(crate::dial::tls_provider());
        let config = config.with_safe_default_protocol_versions().step(STEP)?.with_no_client_auth();
        let key = PrivatePkcs8KeyDer::from(self.key.serialize_der());
        let mut config = config.with_single_cert(chain, key.into()).step(STEP)?;
        config.ignore_client_order = true;
        if offers_http {
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        }
        let mut issued = self.issued.lock();
        if issued.len() >= KEPT {
            issued.clear();
        }
        Ok(issued.entry(entry).or_insert(config.into()).clone())
    }
}
