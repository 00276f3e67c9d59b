//! The client against servers that say exactly what each test needs.

#![allow(clippy::unwrap_used)]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use coppice_client::{Body, Client, Command, Error, SandboxFilter, SnapshotFilter};
use coppice_protocol::api::State;
use coppice_protocol::envd::connect::{self, Code};
use coppice_protocol::error_chain;
use coppice_protocol::templates::Pull;
use serde_json::json;

/// Gives each answer on a connection of its own, and returns the heads of the requests.
/// It does not read a chunked body.
fn server(answers: Vec<Vec<u8>>) -> (String, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let serve = move |answer: Vec<u8>| {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let mut head = String::new();
        while stream.read_line(&mut head).unwrap() > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        stream.read_exact(&mut vec![0; length.map_or(0, |n| n.parse().unwrap())]).unwrap();
        stream.get_mut().write_all(&answer).unwrap();
        head
    };
    (url, thread::spawn(move || answers.into_iter().map(serve).collect()))
}

fn answer(status_and_headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let (body, length) = (body.as_ref(), body.as_ref().len());
    let head = format!("HTTP/1.1 {status_and_headers}\r\nconnection: close\r\n");
    [format!("{head}content-length: {length}\r\n\r\n").as_bytes(), body].concat()
}

fn events(events: &[serde_json::Value], last: &[u8]) -> Vec<u8> {
    let frames: Vec<_> = events.iter().map(|e| connect::encode(&json!({"event": e}))).collect();
    answer("200 OK", [&frames.concat(), last].concat())
}

#[tokio::test]
async fn listings_follow_their_pages() {
    let page = |id| json!([{"snapshotID": id, "names": [], "inRepository": true}]).to_string();
    let (url, requests) =
        server(vec![answer("200 OK\r\nx-next-token: a+b", page("1")), answer("200 OK", page("2"))]);
    let filter = SnapshotFilter { name: Some("n".into()), sandbox_id: None };
    let all = Client::new(&url, "key").unwrap().snapshots(&filter).await.unwrap();
    assert_eq!(all.iter().map(|s| &s.snapshot_id).collect::<Vec<_>>(), ["1", "2"]);
    let second = &requests.join().unwrap()[1];
    assert!(second.starts_with("GET /snapshots?name=n&nextToken=a%2Bb "), "{second}");
    assert!(second.contains("x-api-key: key"));
}

#[tokio::test]
async fn filters_and_names_are_encoded_as_the_sdks_do() {
    let (url, requests) = server(vec![answer("200 OK", "[]"), answer("204 No Content", "")]);
    let client = Client::new(&format!("{url}/"), "key").unwrap();
    let metadata = [("a b".into(), "c&d".into())].into();
    let filter = SandboxFilter { state: Some(State::Paused), metadata, ..Default::default() };
    client.sandboxes(&filter).await.unwrap();
    client.remove_template("ns/a?").await.unwrap();
    let requests = requests.join().unwrap();
    assert!(requests[0].contains("?state=paused&metadata=a%252520b%3Dc%252526d "), "{requests:?}");
    assert!(requests[1].starts_with("DELETE /templates/ns%2Fa%3F "), "{requests:?}");
}

#[tokio::test]
async fn errors_name_their_cause() {
    let (url, requests) = server(vec![
        answer("404 Not Found", r#"{"code": 404, "message": "no such sandbox"}"#),
        answer("307 Temporary Redirect\r\nlocation: http://127.0.0.1:1", "<html>"),
    ]);
    let client = Client::new(&url, "key").unwrap();
    let error = client.kill("x").await.unwrap_err();
    assert!(error.is_not_found() && error.to_string() == "no such sandbox (HTTP 404)");
    assert_eq!(client.kill("x").await.unwrap_err().status(), Some(307));
    requests.join().unwrap();
    let error = error_chain(&client.kill("x").await.unwrap_err());
    assert!(error.starts_with(&format!("cannot reach the node at {url}: Connection refused")));
    assert!(matches!(Client::new("localhost:8000", "key"), Err(Error::BadUrl(_))));
}

#[tokio::test]
async fn an_error_during_an_upload_is_not_lost_to_the_broken_pipe() {
    let progress = format!("{}\n", json!({"progress": {"step": "s", "done": 1, "total": 2}}));
    let error = json!({"error": {"code": 400, "message": "layer 1 is damaged"}});
    let lines = [vec![progress; 20], vec![format!("{error}\n")]].concat();
    let chunks: String =
        lines.iter().map(|line| format!("{:x}\r\n{line}\r\n", line.len())).collect();
    let answer = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{chunks}0\r\n\r\n");
    let (url, _) = server(vec![answer.into_bytes(); 20]);
    let client = Client::new(&url, "key").unwrap();
    for _ in 0..20 {
        let block = Bytes::from(vec![0; 1 << 16]);
        let endless = futures_util::stream::repeat_with(move || std::io::Result::Ok(block.clone()));
        let mut steps = 0;
        let (pull, image) = (Pull::default(), Body::wrap_stream(endless));
        let error = client.import(&pull, image, |_, _, _| steps += 1).await.unwrap_err();
        assert_eq!((error_chain(&error).as_str(), steps), ("layer 1 is damaged (HTTP 400)", 20));
    }
}

#[tokio::test]
async fn a_command_is_routed_without_the_api_key() {
    let stream = [
        json!({"start": {"pid": 7}}),
        json!({"data": {"stdout": "aGkK"}}),
        json!({"keepalive": {}}),
        json!({"data": {"stderr": "bm8="}}),
        json!({"end": {"exited": true, "exitCode": 3}}),
    ];
    let (url, requests) = server(vec![events(&stream, &connect::encode_end(None))]);
    let envd = Client::new(&url, "key").unwrap().envd("box", "tok").unwrap();
    let done = envd.with_user(Some("root".into())).run(&Command::shell("x")).await.unwrap();
    assert_eq!(
        (&done.stdout[..], &done.stderr[..], done.end.exit_code),
        (&b"hi\n"[..], &b"no"[..], 3)
    );
    let head = &requests.join().unwrap()[0];
    for header in ["sandbox-id: box", "sandbox-port: 49983", "token: tok", "Basic cm9vdDo="] {
        assert!(head.contains(header), "{head}");
    }
    assert!(!head.contains("x-api-key") && !head.contains("timeout"), "{head}");
}

#[tokio::test]
async fn a_stream_without_an_end_event_is_an_error() {
    let start = [json!({"start": {"pid": 7}})];
    let late = connect::encode_end(Some(connect::Error::new(Code::DeadlineExceeded, "late")));
    let (url, _) = server(vec![events(&start, &late), events(&start, b"")]);
    let envd = Client::new(&url, "key").unwrap().envd("box", "tok").unwrap();
    assert!(envd.run(&Command::shell("x")).await.unwrap_err().is_deadline());
    assert!(matches!(envd.run(&Command::shell("x")).await, Err(Error::Broken { .. })));
}
