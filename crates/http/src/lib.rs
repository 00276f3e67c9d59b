//! What every HTTP client and every use of TLS shares.

use std::net::IpAddr;
use std::sync::Arc;

use reqwest::{Certificate, Client, ClientBuilder, Url};
use rustls::crypto::CryptoProvider;

pub fn tls_provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "the other provider needs a long C build")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// For libraries that build their own client.
pub fn install_tls_provider() {
    // It fails only if there is one already.
    let _ = Arc::unwrap_or_clone(tls_provider()).install_default();
}

/// A client that trusts the system's CAs, and `ours`. A host that has none can still use those, and
/// plain HTTP. It blocks, to read them.
pub fn client(
    builder: impl Fn() -> ClientBuilder,
    ours: &[Certificate],
) -> reqwest::Result<Client> {
    install_tls_provider();
    let client = builder().tls_certs_merge(ours.to_vec()).build();
    client.or_else(|_| builder().tls_certs_only(ours.to_vec()).build())
}

/// The host of `url`, if that is an address.
pub fn address(url: &Url) -> Option<IpAddr> {
    url.host_str()?.trim_matches(['[', ']']).parse().ok()
}

pub fn is_loopback(url: &Url) -> bool {
    url.host_str() == Some("localhost") || address(url).is_some_and(|it| it.is_loopback())
}
