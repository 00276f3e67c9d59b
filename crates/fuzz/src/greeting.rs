//! How a guest cuts its TLS or HTTP greeting does not change the host that the gate reads in it.

use coppice_net::fuzzing::{Greeting, headers_start, parse_greeting};

pub fn run(input: &[u8]) -> bool {
    let whole = parse_greeting(input);
    let is_named = |it: &Option<Greeting>| matches!(it, Some(Greeting::Tls(_) | Greeting::Http(_)));
    for end in (1..input.len()).step_by(1 + input.len() / 16) {
        let early = parse_greeting(&input[..end]);
        if is_named(&whole) {
            assert!(early.is_none() || early == whole, "{early:?} at {end}, then {whole:?}");
        } else if is_named(&early) {
            // Only TLS judges what follows the greeting.
            assert!(matches!(early, Some(Greeting::Tls(_))), "{early:?} at {end}, then {whole:?}");
        }
    }
    // The header that the gate adds must not be the one too many.
    if let Some(Greeting::Http(_)) = whole
        && input.iter().filter(|&&byte| byte == b'\n').count() < 128
    {
        let (line, rest) = input.split_at(headers_start(input).expect("a request line"));
        assert_eq!(parse_greeting(&[line, b"Connection: close\r\n", rest].concat()), whole);
        let second_host = [line, b"Host: other.test\r\n", rest].concat();
        assert_eq!(parse_greeting(&second_host), Some(Greeting::Nameless));
    }
    is_named(&whole)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let hello = client_hello(b"www.example.test");
    let record = |part: &[u8]| [&[22, 3, 1], &sized(part)[..]].concat();
    vec![
        record(&hello),
        hello.chunks(40).flat_map(record).collect(),
        b"GET /a?b HTTP/1.1\r\nHost: Example.test:8080\r\nAccept: */*\r\n\r\n".into(),
        b"\r\nPOST / HTTP/1.0\nContent-Length: 2\nhost:a.test.\n\nhi".into(),
    ]
}

/// A TLS library's would differ from run to run.
fn client_hello(name: &[u8]) -> Vec<u8> {
    let extension = |kind: u8, body: &[u8]| [&[0, kind], &sized(body)[..]].concat();
    let (server_name, groups, signatures, protocols, versions) = (0, 10, 13, 16, 43);
    let extensions = [
        extension(server_name, &sized(&[&[0], &sized(name)[..]].concat())),
        extension(groups, &sized(&[0, 29])),
        extension(signatures, &sized(&[4, 3, 8, 4])),
        extension(protocols, &sized(b"\x02h2")),
        extension(versions, &[2, 3, 4]),
    ];
    let (version, random, session, suites, compression) = ([3, 3], [7; 32], [0], [0x13, 1], [1, 0]);
    let extensions = sized(&extensions.concat());
    let body = [&version[..], &random, &session, &sized(&suites), &compression, &extensions];
    [&[1, 0], &sized(&body.concat())[..]].concat()
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&u16::try_from(bytes.len()).expect("a short field").to_be_bytes(), bytes].concat()
}
