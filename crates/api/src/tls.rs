//! The node's certificates: given ones, or those of a local CA.

use std::error::Error;
use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, date_time_ymd,
};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Clone)]
pub struct Tls {
    pub(crate) acceptor: TlsAcceptor,
    /// The SHA-256 of its certificate, in hex.
    pub fingerprint: String,
}

impl Tls {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain =
            CertificateDer::pem_slice_iter(chain).collect::<std::result::Result<Vec<_>, _>>()?;
        let fingerprint = chain.first().map(coppice_model::ids::digest).unwrap_or_default();
        let config = ServerConfig::builder_with_provider(coppice_http::tls_provider());
        let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
        let mut config = config.with_single_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self { acceptor: Arc::new(config).into(), fingerprint })
    }

    /// A new CA's certificate and key, in PEM.
    pub fn new_authority() -> Result<(String, String)> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        Ok((authority().self_signed(&key)?.pem(), key.serialize_pem()))
    }

    /// With a new certificate for `names`, which lasts to the end of next year.
    pub fn signed_by(authority_key: &str, names: Vec<String>) -> Result<Self> {
        let issuer = Issuer::new(authority(), KeyPair::from_pem(authority_key)?);
        let (key, mut leaf) =
            (KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?, CertificateParams::new(names)?);
        let year = jiff::Timestamp::now().to_string()[..4].parse::<i32>()?;
        // Apple's systems refuse one that spans more than 825 days.
        (leaf.not_before, leaf.not_after) =
            (date_time_ymd(year - 1, 12, 1), date_time_ymd(year + 2, 1, 1));
        leaf.distinguished_name.push(DnType::CommonName, "Coppice node");
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        Self::from_pem(
            leaf.signed_by(&key, &issuer)?.pem().as_bytes(),
            key.serialize_pem().as_bytes(),
        )
    }
}

/// A stored CA signs under this name, so it must not change.
fn authority() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Coppice local CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}
