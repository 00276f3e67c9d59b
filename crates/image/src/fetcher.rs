//! The HTTP client that keeps to an [`Access`], through redirects and name look-ups.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use coppice_http::is_loopback;
use coppice_protocol::ranges::is_private;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{AUTHORIZATION, LOCATION};
use reqwest::{Client, RequestBuilder, Response, Url, redirect};

use crate::access::Access;
use crate::error::{Error, Result, Source};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a server may stay silent.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;
const PRIVATE: &str =
    "it is a private address, and the operator has not allowed it (--allow-registry)";

#[derive(Clone)]
pub(crate) struct Bounds {
    origin: Url,
    is_trusted: bool,
}

impl Bounds {
    /// Names are checked as they are resolved, so that a second look-up cannot differ.
    pub(crate) fn check(&self, target: &Url) -> std::result::Result<(), &'static str> {
        let address = coppice_http::address(target);
        let is_plain = |url: &Url| url.scheme() == "http";
        let stays_plain =
            is_plain(&self.origin) && is_loopback(&self.origin) == is_loopback(target);
        if !self.is_trusted && (is_loopback(target) || address.is_some_and(is_private)) {
            Err(PRIVATE)
        } else if target.scheme() == "https" || is_plain(target) && stays_plain {
            Ok(())
        } else {
            Err("it leads to plain HTTP")
        }
    }

    /// Sends a request, and follows its redirects. Once they have left its origin, no later hop
    /// gets its credentials. reqwest cannot do that: it drops them for one hop only.
    pub(crate) async fn send(
        &self,
        request: RequestBuilder,
    ) -> std::result::Result<Response, Source> {
        let (client, request) = request.build_split();
        let mut request = request?;
        for _ in 0..=MAX_REDIRECTS {
            let again = request.try_clone();
            // Keep the URL out of errors, since a redirect's often holds a signature.
            let response = client.execute(request).await.map_err(reqwest::Error::without_url)?;
            let Some((target, again)) = redirect_of(&response).zip(again) else {
                return Ok(response);
            };
            self.check(&target).map_err(|why| format!("a redirect is refused: {why}"))?;
            request = again;
            if target.origin() != request.url().origin() {
                // A body may be a form that holds a refresh token, which no other server may see.
                if request.body().is_some() {
                    return Err("a redirect is refused: it leads a body to another server".into());
                }
                request.headers_mut().remove(AUTHORIZATION);
            }
            *request.url_mut() = target;
        }
        Err("too many redirects".into())
    }
}

fn redirect_of(response: &Response) -> Option<Url> {
    let target = response.url().join(response.headers().get(LOCATION)?.to_str().ok()?).ok();
    target.filter(|_| matches!(response.status().as_u16(), 301..=303 | 307 | 308))
}

/// An HTTP client for one origin, and for the places that it sends us to. The client follows no
/// redirect itself: see [`Bounds::send`].
///
/// It blocks, to read the system's CA certificates. A server is silent while it takes an upload, so
/// a client for those has no limit on silence.
pub(crate) fn client_for(origin: &Url, access: &Access, uploads: bool) -> Result<(Client, Bounds)> {
    let bounds = Bounds { origin: origin.clone(), is_trusted: access.trusts(origin) };
    let host = origin.authority();
    bounds.check(origin).map_err(|why| Error::invalid(format!("cannot use {host}: {why}")))?;
    let builder = || {
        let mut builder = Client::builder()
            .user_agent(concat!("coppice/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .http1_only()
            .referer(false)
            .redirect(redirect::Policy::none());
        if !uploads {
            builder = builder.read_timeout(READ_TIMEOUT);
        }
        if !bounds.is_trusted {
            builder = builder.dns_resolver(Arc::new(PublicOnly));
        }
        if is_loopback(origin) { builder.no_proxy() } else { builder }
    };
    let client = coppice_http::client(builder, &access.authorities);
    Ok((client.map_err(|error| unreachable(host, error))?, bounds))
}

struct PublicOnly;

impl Resolve for PublicOnly {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let found: Vec<_> = found.collect();
            let is_closed = |address: IpAddr| is_private(address) && !is_proxy(name.as_str());
            if found.iter().any(|address| is_closed(address.ip())) {
                return Err(PRIVATE.into());
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

fn is_proxy(host: &str) -> bool {
    let names =
        ["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"];
    names.iter().flat_map(std::env::var).any(|proxy| is_at(&proxy, host))
}

/// The scheme of a proxy may be left out.
fn is_at(proxy: &str, host: &str) -> bool {
    let scheme = if proxy.contains("://") { "" } else { "http://" };
    Url::parse(&format!("{scheme}{proxy}")).is_ok_and(|url| url.host_str() == Some(host))
}

pub(crate) fn unreachable(host: &str, error: reqwest::Error) -> Error {
    // Keep the URL out of errors, since a redirect's often holds a signature.
    Error::Unreachable { registry: host.to_owned(), source: error.without_url().into() }
}

/// Starts to download a file that a build names, within the bounds of a pull.
pub async fn download(url: &str, access: Access) -> Result<Response> {
    let parsed = Url::parse(url).map_err(|error| Error::invalid(format!("{url}: {error}")))?;
    let (origin, host) = (parsed.clone(), parsed.host_str().unwrap_or_default().to_owned());
    let (client, bounds) =
        tokio::task::spawn_blocking(move || client_for(&origin, &access, false)).await??;
    let response = bounds.send(client.get(parsed)).await;
    let response = response.and_then(|response| Ok(response.error_for_status()?));
    response.map_err(|source| Error::Download { host, source })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follows(is_trusted: bool, from: &str, to: &str) -> bool {
        Bounds { origin: from.parse().unwrap(), is_trusted }.check(&to.parse().unwrap()).is_ok()
    }

    #[test]
    fn a_proxy_is_known_with_or_without_its_scheme() {
        let proxies = ["https://p.example", "p.example:3128", "me:secret@p.example", "q.example"];
        assert_eq!(proxies.map(|proxy| is_at(proxy, "p.example")), [true, true, true, false]);
    }

    #[test]
    fn plain_http_is_followed_only_from_plain_http() {
        assert!(follows(true, "https://r.example", "https://cdn.example"));
        assert!(follows(true, "http://localhost:5000", "http://127.0.0.1:9000"));
        assert!(!follows(true, "https://r.example", "http://cdn.example"));
        assert!(!follows(true, "https://r.example", "http://127.0.0.1"));
        assert!(!follows(true, "http://localhost:5000", "http://cdn.example"));
    }

    #[test]
    fn only_a_trusted_origin_may_lead_to_a_private_address() {
        for to in [
            "https://10.77.0.1",
            "https://0x7f.1",
            "https://[::ffff:10.77.0.1]",
            "https://[fd00::1]",
        ] {
            assert!(
                follows(true, "https://r.example", to) && !follows(false, "https://r.example", to)
            );
        }
    }
}
