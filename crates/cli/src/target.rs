//! Which node a client command talks to, and with which key.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_client::Client;
use coppice_protocol::paths::{KEY_FILE, URL_FILE};
use serde::{Deserialize, Serialize};

const DEFAULT_URL: &str = "http://127.0.0.1:8000";
const LOGIN_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Target {
    /// The node's URL [default: from `coppice auth`, the data folder, or http://127.0.0.1:8000]
    #[arg(long, env = "COPPICE_URL", help_heading = "Node")]
    url: Option<String>,
    /// The node's API key
    #[arg(
        long,
        env = "COPPICE_API_KEY",
        hide_env_values = true,
        value_name = "KEY",
        help_heading = "Node"
    )]
    api_key: Option<String>,
    /// The data folder of a node on this host, to take the URL and key from
    #[arg(long, env = "COPPICE_DATA_DIR", default_value = crate::DEFAULT_DATA_DIR, value_name = "DIR", help_heading = "Node")]
    data_dir: PathBuf,
}

pub struct Found {
    pub url: String,
    /// The error says why there is none.
    pub key: Result<String>,
}

impl Target {
    pub fn client(&self) -> Result<Client> {
        let Found { url, key } = self.find(Login::load)?;
        Ok(Client::new(&url, &key?)?)
    }

    /// `login` is not called if the flags and variables suffice.
    pub fn find(&self, login: impl FnOnce() -> Result<Option<Login>>) -> Result<Found> {
        let [url, key] = [&self.url, &self.api_key].map(|v| v.as_deref().filter(|v| !v.is_empty()));
        let login = if url.is_some() && key.is_some() { None } else { login()? };
        let local_url = line(&self.data_dir.join(URL_FILE)).unwrap_or_else(|_| DEFAULT_URL.into());
        let url = url.or(login.as_ref().map(|login| login.url.as_str())).unwrap_or(&local_url);
        let url = url.trim_end_matches('/').to_owned();

        // A stored key goes only to the URL that it is stored with.
        let is_target = |other: &str| other.trim_end_matches('/') == url;
        let missing = format!("no API key for {url}: set COPPICE_API_KEY or run `coppice auth`");
        let key = match (key, login) {
            (Some(key), _) => Ok(key.into()),
            (None, Some(login)) if is_target(&login.url) => Ok(login.api_key),
            _ if is_target(&local_url) => line(&self.data_dir.join(KEY_FILE)).context(missing),
            _ => Err(anyhow!(missing)),
        };
        Ok(Found { url, key })
    }
}

fn line(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    Ok(text?.trim().into())
}

/// What `coppice auth` stores.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Login {
    version: u32,
    url: String,
    api_key: String,
}

impl Login {
    pub fn new(url: &str, api_key: &str) -> Self {
        Self { version: LOGIN_VERSION, url: url.into(), api_key: api_key.into() }
    }

    fn dir() -> Result<PathBuf> {
        let xdg = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let config = xdg.or_else(|| Some(env::home_dir()?.join(".config")));
        Ok(config.context("neither XDG_CONFIG_HOME nor HOME is set")?.join("coppice"))
    }

    fn path() -> Result<PathBuf> {
        Ok(Self::dir()?.join("auth.json"))
    }

    pub fn load() -> Result<Option<Self>> {
        let Some(path) = Self::path().ok().filter(|path| path.exists()) else { return Ok(None) };
        let read = || {
            let login: Self = serde_json::from_slice(&fs::read(&path)?)?;
            ensure!(login.version == LOGIN_VERSION, "it has format version {}", login.version);
            Ok(Some(login))
        };
        read().with_context(|| {
            format!("cannot use {}, which `coppice auth` replaces", path.display())
        })
    }

    pub fn store(&self) -> Result<PathBuf> {
        let (dir, path) = (Self::dir()?, Self::path()?);
        let write = || -> io::Result<()> {
            fs::create_dir_all(&dir)?;
            // Temporary files have mode 0600 from the start.
            let mut file = tempfile::NamedTempFile::new_in(&dir)?;
            writeln!(file, "{}", serde_json::to_string_pretty(self)?)?;
            file.as_file().sync_all()?;
            Ok(file.persist(&path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    pub fn forget() -> Result<()> {
        let path = Self::path()?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.with_context(|| format!("cannot remove {}", path.display())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_key_stays_with_its_url() {
        let dir = tempfile::tempdir().unwrap();
        let find = |url: Option<&str>, key: Option<&str>, logged_in: bool| {
            let (url, api_key) = (url.map(Into::into), key.map(Into::into));
            let target = Target { url, api_key, data_dir: dir.path().into() };
            let login = logged_in.then(|| Login::new("http://stored", "stored-key"));
            let found = target.find(|| Ok(login)).unwrap();
            format!("{} {}", found.url, found.key.unwrap_or("none".into()))
        };
        assert_eq!(find(None, None, false), "http://127.0.0.1:8000 none");
        fs::write(dir.path().join("url"), "http://local\n").unwrap();
        fs::write(dir.path().join("api-key"), "local-key\n").unwrap();
        assert_eq!(find(None, None, false), "http://local local-key");
        assert_eq!(find(None, None, true), "http://stored stored-key");
        assert_eq!(find(None, Some("given"), true), "http://stored given");
        assert_eq!(find(Some("http://local/"), None, true), "http://local local-key");
        assert_eq!(find(Some("http://other"), None, true), "http://other none");
    }
}
