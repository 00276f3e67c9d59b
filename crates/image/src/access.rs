//! Where a client may make the node fetch from, and with whose credentials.

use std::path::Path;
use std::str::FromStr;

use reqwest::{Certificate, Url};

use crate::credentials::Credentials;
use crate::error::{Error, Result};
use crate::reference::{HUB, Reference, canonical};

#[derive(Clone, Debug, Default)]
pub struct Access {
    pub credentials: Option<Credentials>,
    /// The operator may use loopback, the node's own credentials, and stored layers unchecked.
    pub is_operator: bool,
    /// `host` or `host:port`. These may be private, and may send the node anywhere.
    pub allowed: Vec<String>,
    /// Asked in place of the registries that they stand for, in this order.
    pub mirrors: Vec<Mirror>,
    /// If there are any, images may be named only in these registries, or under these paths of them.
    pub only: Vec<String>,
    /// Trusted besides the system's.
    pub authorities: Vec<Certificate>,
}

/// `[REGISTRY=]HOST[:PORT][/PATH]`. The registry is Docker Hub unless it is named.
#[derive(Clone, Debug)]
pub struct Mirror {
    of: String,
    at: String,
}

impl FromStr for Mirror {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let (of, at) = text.split_once('=').unwrap_or((HUB, text));
        // A single word would name someone's account on Docker Hub, and not a host.
        let is_valid = |name: &str| {
            let host = canonical(name.split('/').next().unwrap_or(name));
            Reference::parse(&format!("{name}/a")).is_ok_and(|parsed| parsed.registry == host)
        };
        let mirror = Self { of: canonical(of), at: at.to_owned() };
        let is_valid = is_valid(of) && !of.contains('/') && is_valid(at);
        let form = "expected [REGISTRY=]HOST[:PORT][/PATH], with no scheme, and a dot or a port";
        is_valid.then_some(mirror).ok_or(form)
    }
}

impl Access {
    /// Fails unless the allowlist lets requests name this image.
    pub fn permits(&self, image: &str) -> Result<()> {
        self.permitted(Reference::parse(image)?).map(drop)
    }

    pub(crate) fn permitted(&self, reference: Reference) -> Result<Reference> {
        let Reference { registry, repository, .. } = &reference;
        let covers = |entry: &String| {
            let (host, path) = entry.split_once('/').unwrap_or((entry, ""));
            canonical(host) == *registry && Path::new(repository).starts_with(path)
        };
        if self.only.is_empty() || self.only.iter().any(covers) {
            return Ok(reference);
        }
        Err(Error::invalid(format!(
            "{registry}/{repository} is not among the registries that this node may use (--only-registry)"
        )))
    }

    /// Where to ask for an image, in order, and with what. The credentials are for the registry
    /// that the image names, so a mirror does not get them.
    pub(crate) fn places(&self, reference: Reference) -> Result<Vec<(Reference, Self)>> {
        let reference = self.permitted(reference)?;
        let mirrors = self.mirrors.iter().filter(|mirror| mirror.of == reference.registry);
        let places = mirrors.map(|mirror| {
            let place = Reference::parse(&format!("{}/{reference}", mirror.at))?;
            let credentials = self.credentials.clone().filter(|_| place.registry == mirror.of);
            Ok((place, Self { credentials, ..self.clone() }))
        });
        let places = places.collect::<Result<Vec<_>>>()?;
        Ok(if places.is_empty() { vec![(reference, self.clone())] } else { places })
    }

    pub(crate) fn trusts(&self, origin: &Url) -> bool {
        let host = origin.host_str().unwrap_or_default();
        let with_port = format!("{host}:{}", origin.port_or_known_default().unwrap_or(0));
        let names = |entry: &str| [host, &with_port].iter().any(|n| n.eq_ignore_ascii_case(entry));
        let mirrors = self.mirrors.iter().filter_map(|mirror| mirror.at.split('/').next());
        self.is_operator && coppice_http::is_loopback(origin)
            || self.allowed.iter().map(String::as_str).chain(mirrors).any(names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_and_its_registry_must_be_hosts() {
        let is_taken = |text: &str| text.parse::<Mirror>().is_ok();
        assert_eq!(["mirror", "mirror/hub", "mine=m.example"].map(is_taken), [false; 3]);
        assert_eq!(["mirror:443", "localhost", "docker.io"].map(is_taken), [true; 3]);
    }

    #[test]
    fn mirrors_stand_in_for_their_registry_within_the_allowlist() {
        let mirrors = ["m.example/hub", "r.example=m.example:5000", "r.example=r.example"];
        let access = Access {
            mirrors: mirrors.map(|text| text.parse().unwrap()).into(),
            only: ["index.docker.io/library", "R.example", "s.example/team"].map(Into::into).into(),
            ..Access::default()
        };
        let places = |image| {
            let places = access.places(Reference::parse(image).unwrap()).ok()?;
            Some(places.iter().map(|(place, _)| place.in_full()).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(places("a:1").unwrap(), "m.example/hub/library/a:1");
        assert_eq!(places("r.example/a:1").unwrap(), "m.example:5000/a:1 r.example/a:1");
        assert_eq!(places("s.example/team/a:1").unwrap(), "s.example/team/a:1");
        assert_eq!([places("team/a"), places("s.example/teams/a")], [None, None]);
    }
}
