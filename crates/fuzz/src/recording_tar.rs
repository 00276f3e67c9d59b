//! An exported recording is read without a panic, and leaves no file behind.

use coppice_egress::fuzzing::read_archive;
use coppice_layers::LayerDir;

/// Of `hello`.
const DIGEST: &str = "2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824";

pub fn run(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().expect("a folder");
    let dir = LayerDir::open(folder.path()).expect("a folder of layers");
    let is_read = read_archive(input, &dir, |_| Ok(())).is_ok();
    assert_eq!(std::fs::read_dir(folder.path()).expect("the folder").count(), 0);
    is_read
}

pub fn seeds() -> Vec<Vec<u8>> {
    let answer = format!(
        r#"{{"variant":"v","by":"a","times":1,"status":200,"headers":[["etag","1"]],"body":{{"sha256":"{DIGEST}","bytes":5}}}}"#
    );
    let request = format!(
        r#"{{"key":"{DIGEST:.32}","method":"GET","url":"http://a.test/","answers":[{answer}]}}"#
    );
    let (body, mut tar) = (format!("bodies/{DIGEST}"), tar::Builder::new(Vec::new()));
    for (path, text) in [
        (&*body, "hello"),
        ("requests/a.json", &request),
        ("recording.json", r#"{"format":1,"requests":1}"#),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        tar.append_data(&mut header, path, text.as_bytes()).expect("a tar in memory");
    }
    vec![tar.into_inner().expect("a tar in memory")]
}
