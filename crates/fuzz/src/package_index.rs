//! What is left of a package index tells of nothing later. The input is `PATH\nDOCUMENT`.

use coppice_egress::fuzzing::{Index, filter};

const ACCEPT: &str = "application/vnd.pypi.simple.v1+json";

pub fn run(input: &[u8]) -> bool {
    let Some(at) = input.iter().position(|&byte| byte == b'\n') else { return false };
    let (path, cutoff) =
        (String::from_utf8_lossy(&input[..at]), "2024-03-01T00:00:00Z".parse().expect("a time"));
    let _ = filter(&path, "text/html", input[at + 1..].into(), cutoff);
    let Ok((Index::Filtered { body, .. }, _)) =
        filter(&path, ACCEPT, input[at + 1..].into(), cutoff)
    else {
        return false;
    };
    let (_, dates) = filter(&path, ACCEPT, body, cutoff).expect("a filtered index can be read");
    assert!(dates.iter().all(|&(_, at)| at <= cutoff), "{dates:?}");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        r#"/simple/a/ {"meta":{"api-version":"1.1"},"versions":["1","2"],"files":[{"filename":"a-1.zip","url":"1","upload-time":OLD},{"filename":"a-2.zip","url":"2","upload-time":NEW}]}"#,
        r#"/pypi/a/json {"info":{"name":"a","version":"2"},"urls":[{"upload_time_iso_8601":NEW}],"releases":{"1":[{"upload_time_iso_8601":OLD}]}}"#,
        r#"/a {"dist-tags":{"latest":"2.0.0"},"versions":{"1.0.0":{"dist":{"tarball":"a"}},"2.0.0":{}},"time":{"1.0.0":OLD,"2.0.0":NEW}}"#,
        r#"/1/a {"name":"a","vers":"1.0.0","cksum":"","pubtime":OLD} {"name":"a","vers":"2.0.0","cksum":"","pubtime":NEW}"#,
        r#"/c/noarch/repodata.json {"packages":{"a":{"timestamp":1600000000000},"b":{"timestamp":1800000000}}}"#,
    ];
    let dated = |seed: &str| {
        seed.replace("OLD", r#""2024-01-01T00:00:00Z""#).replace("NEW", r#""2024-06-01T00:00:00Z""#)
    };
    seeds.map(|seed| dated(seed).replace(' ', "\n").into()).into()
}
