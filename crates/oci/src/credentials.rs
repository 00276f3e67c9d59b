//! Registry credentials, and Docker's file of them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt, fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_protocol::templates;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::reference::{HUB, Reference, canonical};

/// The name under which Docker keeps an OAuth2 refresh token.
pub const IDENTITY_TOKEN: &str = "<token>";

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl Credentials {
    pub fn identity_token(&self) -> Option<&str> {
        (self.username == IDENTITY_TOKEN).then_some(&self.password)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Credentials")
            .field("username", &self.username)
            .finish_non_exhaustive()
    }
}

/// What `config.json` in `$DOCKER_CONFIG`, or else in `~/.docker`, holds for an image's registry,
/// or what the helper that it names does. It blocks.
pub fn docker_credentials(reference: &str) -> Result<Option<Credentials>> {
    let registry = Reference::parse(reference)?.registry;
    let named = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let dir = named.or_else(|| Some(env::home_dir()?.join(".docker")));
    dir.map_or(Ok(None), |dir| look_up(&dir.join("config.json"), &registry))
}

/// The same, as a request to a node has it.
pub fn login(reference: &str) -> Result<Option<templates::Credentials>> {
    let found = docker_credentials(reference)?;
    Ok(found
        .map(|Credentials { username, password }| templates::Credentials { username, password }))
}

fn look_up(path: &Path, registry: &str) -> Result<Option<Credentials>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct File {
        auths: Option<BTreeMap<String, Login>>,
        cred_helpers: Option<BTreeMap<String, String>>,
        creds_store: Option<String>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Login {
        auth: String,
        username: String,
        password: String,
        identitytoken: String,
    }

    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        outcome => outcome.map_err(Error::file(path))?,
    };
    // The parser's own message could quote a secret.
    let malformed = |place| Error::invalid(format!("{} is malformed {place}", path.display()));
    let file: File = serde_json::from_slice(&bytes)
        .map_err(|error| malformed(format!("at line {}", error.line())))?;
    // Keys are hosts, or URLs such as https://index.docker.io/v1/.
    let is_ours = |key: &str| {
        let host = key.rsplit("://").next().and_then(|rest| rest.split('/').next());
        host.map(canonical).as_deref() == Some(registry)
    };
    let named = file.cred_helpers.unwrap_or_default().into_iter().find(|(key, _)| is_ours(key));
    let found = match (named, file.creds_store) {
        (Some((_, helper)), _) if !helper.is_empty() => ask_helper(&helper, registry)?,
        // A store serves every registry, so one that is broken must not stop public pulls.
        (None, Some(store)) => ask_helper(&store, registry).unwrap_or(None),
        _ => None,
    };
    if found.is_some() {
        return Ok(found);
    }
    let logins = file.auths.unwrap_or_default().into_iter().filter(|(key, _)| is_ours(key));
    for (_, Login { auth, username, password, identitytoken }) in logins {
        if !identitytoken.is_empty() {
            let username = IDENTITY_TOKEN.into();
            return Ok(Some(Credentials { username, password: identitytoken }));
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

fn ask_helper(name: &str, registry: &str) -> Result<Option<Credentials>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }

    let program = format!("docker-credential-{name}");
    let server = if registry == HUB { "https://index.docker.io/v1/" } else { registry };
    let run = || {
        let mut command = Command::new(&program);
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut helper = command.spawn()?;
        // The write fails if the helper exits without reading, and then its output says why.
        let _ = helper.stdin.take().map(|mut input| input.write_all(server.as_bytes()));
        helper.wait_with_output()
    };
    let failed = |why: &str| Error::invalid(format!("{program} failed for {registry}: {why:.300}"));
    let output = run().map_err(|error| failed(&error.to_string()))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return if said.contains("credentials not found") {
            Ok(None)
        } else {
            Err(failed(said.trim()))
        };
    }
    let Answer { username, secret } =
        serde_json::from_slice(&output.stdout).map_err(|_| failed("its answer is malformed"))?;
    Ok(Some(Credentials { username, password: secret }).filter(|it| !it.password.is_empty()))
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
