//! Answers as envd does when all is well, and when every command ends at once.

use crate::http::{NO_CONTENT, Request};

const ENDLESS: &[u8] = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";
/// Connect's frames, each with its flags.
const COMMAND: [(u8, &str); 3] = [
    (0, r#"{"event":{"start":{"pid":2}}}"#),
    (0, r#"{"event":{"end":{"exited":true,"status":"exit status 0"}}}"#),
    (2, "{}"),
];

pub fn answer(request: &Request) -> Vec<u8> {
    match &*request.path {
        "/v1/init" | "/v1/events" => ENDLESS.into(),
        "/process.process/start" => {
            let frame = |(flags, text): (u8, &str)| {
                [&[flags], &(text.len() as u64).to_be_bytes()[4..], text.as_bytes()].concat()
            };
            let body = COMMAND.map(frame).concat();
            let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len());
            [head.into_bytes(), body].concat()
        }
        _ => NO_CONTENT.into(),
    }
}
