//! As much of HTTP/1.1 as the node's requests need.

pub const NO_CONTENT: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";

pub struct Request {
    pub path: String,
    pub body: String,
}

impl Request {
    /// Removes a request from the front of `received`, if all of it is there.
    pub fn take(received: &mut Vec<u8>) -> Option<Self> {
        let start = received.windows(4).position(|it| it == b"\r\n\r\n")? + 4;
        let head = String::from_utf8_lossy(&received[..start]).to_lowercase();
        let length =
            head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let end = start + length.unwrap_or(0);
        let body = String::from_utf8_lossy(received.get(start..end)?).into();
        received.drain(..end);
        Some(Self { path: head.split(' ').nth(1)?.into(), body })
    }
}
