//! Cargo's sparse index, which has a line of JSON for each version of a crate.

use super::index::{Index, Sieve};
use super::json::Members;

/// The path of a crate's lines in an index.
pub(super) fn place(name: &str) -> Option<String> {
    let name = Some(name.to_lowercase())
        .filter(|it| it.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it)));
    Some(match name.as_deref().unwrap_or("-") {
        name if name.len() < 3 => format!("{}/{name}", name.len()),
        name if name.len() == 3 => format!("3/{name:.1}/{name}"),
        name => format!("{name:.2}/{:.2}/{name}", name.get(2..)?),
    })
}

pub(super) fn filter(text: &[u8], sieve: &mut Sieve) -> Option<Index> {
    let (mut body, mut is_index) = (Vec::new(), false);
    for line in text.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty()) {
        let release =
            serde_json::from_slice::<Members<'_>>(line).ok().filter(|it| it.raw("cksum").is_some());
        let named = release
            .as_ref()
            .and_then(|it| Some((it.get::<String>("name")?, it.get::<String>("vers")?, it)));
        match named {
            Some((name, version, release)) => {
                is_index = true;
                if sieve.keeps(Some(format!("{name}-{version}.crate")), release.date("pubtime")) {
                    body.extend([line, b"\n"].concat());
                }
            }
            None if is_index => {}
            None => return None,
        }
    }
    is_index.then_some({
        if body.is_empty() { Index::Later } else { Index::Filtered { kind: "text/plain", body } }
    })
}
