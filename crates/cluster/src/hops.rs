//! What every proxy does between two connections.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

const HOP_HEADERS: [&str; 7] = [
    "connection",
    "keep-alive",
    "upgrade",
    "expect",
    "te",
    "proxy-authorization",
    "proxy-connection",
];

/// Removes the headers that are about one connection, except a protocol upgrade. Says if there is
/// one.
pub fn strip_hop_headers(headers: &mut HeaderMap) -> bool {
    let is_hop = |name: &&HeaderName| HOP_HEADERS.contains(&name.as_str());
    let mut gone: Vec<_> = headers.keys().filter(is_hop).cloned().collect();
    if gone.is_empty() {
        return false;
    }
    let lists = || headers.get_all(header::CONNECTION).iter().filter_map(|it| it.to_str().ok());
    let listed = || lists().flat_map(|list| list.split(',')).map(str::trim);
    let is_upgrade = listed().any(|name| name.eq_ignore_ascii_case("upgrade"));
    let protocol = headers.get(header::UPGRADE).filter(|_| is_upgrade).cloned();
    let others = listed().filter(|name| !HOP_HEADERS.contains(name));
    gone.extend(others.filter_map(|name| name.parse::<HeaderName>().ok()));
    for name in gone {
        headers.remove(name);
    }
    let Some(protocol) = protocol else { return false };
    headers.insert(header::UPGRADE, protocol);
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    true
}

/// Carries bytes both ways, once both sides have switched protocols.
pub async fn splice(near: OnUpgrade, far: OnUpgrade) {
    if let Ok((near, far)) = tokio::try_join!(near, far) {
        // Either side may end it abruptly, which closes the other.
        let _ =
            tokio::io::copy_bidirectional(&mut TokioIo::new(near), &mut TokioIo::new(far)).await;
    }
}
