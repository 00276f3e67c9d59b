//! What the egress gateway reads of a request, and masks in an answer. The input is
//! `URL\nCONTENT-TYPE\nBODY`.

use coppice_egress::fuzzing::{Mask, PackageFile, canonical_body, plain_path, redact};

pub fn run(input: &[u8]) -> bool {
    let [url, kind, body] = input.splitn(3, |&byte| byte == b'\n').collect::<Vec<_>>()[..] else {
        return false;
    };
    let (url, kind) = (String::from_utf8_lossy(url), String::from_utf8_lossy(kind));
    assert_eq!(redact(&redact(&url)), redact(&url));
    for encoding in ["", "gzip"] {
        canonical_body(&kind, encoding, body);
    }
    let mut mask = Mask::new(&[kind.to_string()]);
    let mut masked: Vec<u8> =
        body.chunks(1 + url.len() % 7).flat_map(|chunk| mask.push(chunk)).collect();
    masked.extend(mask.finish());
    assert_eq!(masked.len(), body.len());
    let is_masked = kind.len() >= 6 && !kind.contains('*');
    assert!(!is_masked || !masked.windows(kind.len()).any(|it| it == kind.as_bytes()));

    let Some(path) = plain_path(url.split('?').next().unwrap_or_default()) else { return false };
    assert_eq!(plain_path(&path).as_ref(), Some(&path), "it has a second reading");
    let Some(id) = PackageFile::id_of(&path) else { return false };
    // Neither what follows a file's name nor a failure to find its index makes it another file.
    let file = PackageFile::parse(&format!("{path}/more-1.0.zip")).expect("a package's file");
    assert_eq!(file.id, id);
    assert!(file.indexes.iter().all(|index| index.starts_with('/') && !index.starts_with("//")));
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    [
        "/p/a_b-1.0-py3-none-any.whl.metadata?token=a&b=c\napplication/json\n{\"b\":[1],\"token\":\"application/json\"}",
        "/@s%2fa/-/a-1.0.0.tgz\napplication/x-git-upload-pack-request\n0018want abc agent=git/2\n00000009done\n",
        "/api/v1/crates/abcd/1.0.0/download\nmultipart/form-data; boundary=b\n--b\r\nx\r\n--b--",
        "/crates/a-1.0.0.crate\napplication/x-www-form-urlencoded\nb=1&sig=%41&expires=2",
        "/a.test/m/@v/v1.0.0.info\nababab\nabababababa",
        "/c/linux-64/a-1-0.tar.bz2\n\n",
    ]
    .map(Vec::from)
    .into()
}
