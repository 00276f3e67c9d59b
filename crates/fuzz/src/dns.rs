//! What the name server sends, to the guest or onwards, is about the name that was judged.

use std::net::Ipv4Addr;

use coppice_net::fuzzing::{Query, RCODE, TYPE, addresses_in, is_host_name, new_query};

const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(203, 0, 113, 9)];

pub fn run(input: &[u8]) -> bool {
    assert!(addresses_in(input).len() * 15 <= input.len(), "an A record takes 15 bytes or more");
    let Some(query) = Query::parse(input) else { return false };
    let refusal = query.reply(RCODE::NameError, &[]).expect("a refusal");
    assert_eq!(refusal[..2], input[..2]);
    assert_eq!(Query::parse(&refusal).expect("a question in the refusal").name, query.name);

    // No policy lists any other kind of name.
    if is_host_name(&query.name) {
        let bare = query.bare().expect("a query to pass on");
        assert_eq!(bare.len(), 12 + query.name.len() + 2 + 4, "more than a question goes out");
        let passed = Query::parse(&bare).expect("a question in what is passed on");
        assert_eq!(passed.name, query.name);

        let answer = passed.reply(RCODE::NoError, &ADDRESSES).expect("an answer");
        let mut restored = answer.clone();
        query.restore_case(&mut restored);
        assert!(restored.eq_ignore_ascii_case(&answer), "the guest changed the resolver's answer");
        let addresses = addresses_in(&restored);
        assert!(addresses.is_empty() || addresses == ADDRESSES);
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    // A compressed name: `x`, and then a pointer to the header, which reads as `a`.
    let mut seeds = vec![b"\x01a\0\0\0\x01\0\0\0\0\0\0\x01x\xc0\0\0\x01\0\x01".to_vec()];
    for (name, kind) in [("Www.Example.test", TYPE::A), ("a.b", TYPE::AAAA), ("_s.t", TYPE::SRV)] {
        let query = new_query(0x0161, name, kind.into()).expect("a query");
        let answer = Query::parse(&query).and_then(|it| it.reply(RCODE::NoError, &ADDRESSES));
        // An EDNS record with one option.
        let mut extended =
            [&query, &b"\0\0\x29\x04\xd0\0\0\0\0\0\x06\0\x0c\0\x02\0\0"[..]].concat();
        extended[11] = 1;
        seeds.extend([query, answer.expect("an answer"), extended]);
    }
    seeds
}
