//! Names of images in registries: `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`.

use std::fmt;

use coppice_http::is_loopback;
use reqwest::Url;

use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::local::{ARCHIVE_PREFIX, LAYOUT_PREFIX};

pub const HUB: &str = "docker.io";
const HUB_API: &str = "registry-1.docker.io";

#[derive(Clone, Debug)]
pub struct Reference {
    /// The host, with its port if one was given.
    pub registry: String,
    pub repository: String,
    pub tag: String,
    /// Takes precedence over the tag.
    pub digest: Option<Digest>,
    /// Where the registry's API is.
    pub origin: Url,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |reason| Error::Reference { reference: format!("{text:.300}"), reason };
        if text.starts_with(LAYOUT_PREFIX) || text.starts_with(ARCHIVE_PREFIX) {
            return Err(invalid("a node reads no local paths; send the image with `coppice pull`"));
        }
        let rest = text.strip_prefix("docker://").unwrap_or(text);
        if rest.contains("://") {
            return Err(invalid("leave out the URL scheme"));
        }
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(a, b)| (a, Some(b)));
        let bad_digest = || invalid("the digest must be sha256: and 64 hexadecimal digits");
        let digest = digest.map(|it| Digest::parse(it).ok_or_else(bad_digest)).transpose()?;
        let (registry, rest) = match rest.split_once('/') {
            Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
            _ => (HUB, rest),
        };
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));

        let edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_name = |name: &str| {
            name.starts_with(edge)
                && name.ends_with(edge)
                && name.chars().all(|c| edge(c) || "._-".contains(c))
        };
        if repository.len() > 255 || !repository.split('/').all(is_name) {
            return Err(invalid(
                "the name must be lower-case letters and digits, joined by . _ - /",
            ));
        }
        let made_of = |text: &str, others: &str| {
            text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        if !(1..=128).contains(&tag.len()) || tag.starts_with(['.', '-']) || !made_of(tag, "._-") {
            return Err(invalid("the tag must be up to 128 letters, digits and . _ -"));
        }

        let registry = canonical(registry);
        let host = if registry == HUB { HUB_API } else { &registry };
        let url = |scheme| Url::parse(&format!("{scheme}://{host}")).ok();
        let origin = url("http").filter(is_loopback).or_else(|| url("https"));
        let origin = origin.filter(|_| made_of(host, "._-:[]"));
        let origin = origin.ok_or_else(|| invalid("the registry must be HOST or HOST:PORT"))?;
        let official = registry == HUB && !repository.contains('/');
        let repository = format!("{}{repository}", if official { "library/" } else { "" });
        Ok(Self { registry, repository, tag: tag.into(), digest, origin })
    }

    pub fn in_full(&self) -> String {
        format!("{}/{self}", self.registry)
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.digest {
            Some(digest) => write!(formatter, "{}@{digest}", self.repository),
            None => write!(formatter, "{}:{}", self.repository, self.tag),
        }
    }
}

/// One spelling for each image: `python` is `docker.io/library/python:latest`.
pub fn full_name(reference: &str) -> Result<String> {
    Ok(Reference::parse(reference)?.in_full())
}

/// One spelling for each registry.
pub fn canonical(registry: &str) -> String {
    let registry = registry.to_ascii_lowercase();
    if ["index.docker.io", HUB_API].contains(&&*registry) { HUB.into() } else { registry }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shorthand_is_expanded_and_only_loopback_is_plain() {
        let digest = Digest::of("");
        for (text, expected) in [
            ("python", "https://registry-1.docker.io/ library/python:latest"),
            ("index.docker.io/python:3", "https://registry-1.docker.io/ library/python:3"),
            ("docker://team/app:V_1", "https://registry-1.docker.io/ team/app:V_1"),
            ("r.example:5000/a/b/c", "https://r.example:5000/ a/b/c:latest"),
            ("localhost.example/a", "https://localhost.example/ a:latest"),
            ("localhost/a", "http://localhost/ a:latest"),
            ("127.0.0.2:443/a:b", "http://127.0.0.2:443/ a:b"),
            (&format!("[::1]:5000/a:b@{digest}"), &format!("http://[::1]:5000/ a@{digest}")),
        ] {
            let reference = Reference::parse(text).unwrap();
            assert_eq!(format!("{} {reference}", reference.origin), expected);
        }
    }

    #[test]
    fn bad_references_say_what_is_wrong() {
        for (text, cause) in [
            ("", "the name"),
            ("Python", "the name"),
            ("r.example/a/../b", "the name"),
            ("a:", "the tag"),
            ("a:b?c", "the tag"),
            ("a@sha256:12", "the digest"),
            ("r.example:port/a", "the registry"),
            ("r.example#/a", "the registry"),
            ("https://r.example/a", "scheme"),
            ("oci:/images/a", "coppice pull"),
            ("docker-archive:a.tar", "coppice pull"),
        ] {
            let message = Reference::parse(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
