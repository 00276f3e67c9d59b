//! What every proxy does between two connections.

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

/// Removes the headers that are about one connection, except a protocol upgrade. Says if there is
/// one.
pub fn strip_hop_headers(headers: &mut HeaderMap) -> bool {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed =
        listed.flat_map(|list| list.split(',')).filter_map(|name| name.trim().parse().ok());
    let listed: Vec<HeaderName> = listed.collect();
    let protocol = headers.remove(header::UPGRADE).filter(|_| listed.contains(&header::UPGRADE));
    for name in listed {
        headers.remove(name);
    }
    for name in
        ["connection", "keep-alive", "expect", "te", "proxy-authorization", "proxy-connection"]
    {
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
