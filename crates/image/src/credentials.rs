//! Registry credentials, and Docker's file of them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::reference::{Reference, canonical};

#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Credentials")
            .field("username", &self.username)
            .finish_non_exhaustive()
    }
}

/// What `config.json` in `$DOCKER_CONFIG`, or else in `~/.docker`, holds for an image's registry.
pub fn docker_credentials(reference: &str) -> Result<Option<Credentials>> {
    let registry = Reference::parse(reference)?.registry;
    let named = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let dir = named.or_else(|| Some(env::home_dir()?.join(".docker")));
    dir.map_or(Ok(None), |dir| look_up(&dir.join("config.json"), &registry))
}

fn look_up(path: &Path, registry: &str) -> Result<Option<Credentials>> {
    #[derive(Deserialize)]
    struct File {
        auths: Option<BTreeMap<String, Login>>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Login {
        auth: String,
        username: String,
        password: String,
    }

    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        outcome => outcome.map_err(Error::file(path))?,
    };
    // The parser's own message could quote a secret.
    let malformed = |place| Error::invalid(format!("{} is malformed {place}", path.display()));
    let file: File = serde_json::from_slice(&bytes)
        .map_err(|error| malformed(format!("at line {}", error.line())))?;
    for (key, Login { auth, username, password }) in file.auths.unwrap_or_default() {
        // Keys are hosts, or URLs such as https://index.docker.io/v1/.
        let host = key.rsplit("://").next().and_then(|rest| rest.split('/').next());
        if host.map(canonical).as_deref() != Some(registry) {
            continue;
        }
        if !auth.is_empty() {
            let text = BASE64_STANDARD.decode(auth).ok().and_then(|it| String::from_utf8(it).ok());
            let pair = text.as_deref().and_then(|text| text.split_once(':'));
            let (username, password) = pair.ok_or_else(|| malformed(format!("for {registry}")))?;
            return Ok(Some(Credentials { username: username.into(), password: password.into() }));
        }
        if !username.is_empty() {
            return Ok(Some(Credentials { username, password }));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_are_found_by_registry() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("config.json");
        let find =
            |registry| look_up(&path, registry).unwrap().map(|it| (it.username, it.password));
        assert_eq!(find("docker.io"), None);

        let auths = serde_json::json!({"auths": {
            "https://index.docker.io/v1/": {"auth": BASE64_STANDARD.encode("hub:a:b")},
            "r.example:5000": {"username": "plain", "password": "text"},
            "helper.example": {},
            "broken.example": {"auth": "!"},
        }});
        fs::write(&path, auths.to_string()).unwrap();
        assert_eq!(find("docker.io"), Some(("hub".into(), "a:b".into())));
        assert_eq!(find("r.example:5000"), Some(("plain".into(), "text".into())));
        assert_eq!(find("r.example"), None);
        assert_eq!(find("helper.example"), None);
        let message = look_up(&path, "broken.example").unwrap_err().to_string();
        assert!(message.ends_with("is malformed for broken.example"), "{message}");
    }
}
