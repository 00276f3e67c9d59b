//! `auth` and `env`.

use std::io::{IsTerminal, Write, stderr, stdin};

use anyhow::{Context, Result, ensure};
use coppice_client::Client;
use rustix::termios::LocalModes;

use crate::target::{Found, Login, Target};
use crate::{output, terminal};

#[derive(clap::Args)]
pub struct Auth {
    /// Delete the stored URL and key
    #[arg(long)]
    forget: bool,
    #[command(flatten)]
    target: Target,
}

impl Auth {
    pub async fn run(self) -> Result<()> {
        if self.forget {
            return Login::forget();
        }
        // What was stored before plays no part, so a stale key or a damaged file can be replaced.
        let Found { url, key } = self.target.find(|| Ok(None))?;
        let key = match key {
            Ok(key) => key,
            Err(_) => ask_for_key(&url).await?,
        };
        Client::new(&url, &key)?.node_info().await?;
        let path = Login::new(&url, &key).store()?;
        let _ = writeln!(stderr(), "Stored the key for {url} in {}", path.display());
        Ok(())
    }
}

async fn ask_for_key(url: &str) -> Result<String> {
    let _hidden = terminal::Mode::set(|settings| {
        settings.local_modes.remove(LocalModes::ECHO);
        settings.local_modes.insert(LocalModes::ECHONL);
    })?;
    if stdin().is_terminal() {
        let _ = write!(stderr(), "API key for {url}: ");
    }
    let line = tokio::task::spawn_blocking(|| stdin().lines().next()).await?;
    let line = line.transpose().context("cannot read the API key")?.unwrap_or_default();
    ensure!(!line.trim().is_empty(), "no API key: pass --api-key, or give it on standard input");
    Ok(line.trim().into())
}

pub async fn print_env(target: &Target) -> Result<()> {
    let Found { url, key } = target.find(Login::load)?;
    output::print(exports(&url, &key?)?).await
}

fn exports(url: &str, key: &str) -> Result<String> {
    let rest = url.strip_prefix("http://").or(url.strip_prefix("https://"));
    let rest = rest.ok_or_else(|| coppice_client::Error::BadUrl(url.into()))?;
    // The SDKs put labels in front of the domain, which works with `localhost` and not with an
    // address. It also keeps any call that no URL covers away from E2B's cloud.
    let domain = match rest.split('/').next().unwrap_or(rest) {
        host if host.starts_with("127.0.0.1:") => host.replacen("127.0.0.1", "localhost", 1),
        host => host.into(),
    };
    let variables = [
        ("E2B_API_KEY", key),
        ("E2B_API_URL", url),
        ("E2B_SANDBOX_URL", url),
        ("E2B_VOLUME_API_URL", url),
        ("E2B_DOMAIN", &domain),
    ];
    Ok(variables.map(|(name, value)| format!("export {name}={}\n", quote(value))).concat())
}

fn quote(value: &str) -> String {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c)) {
        return value.into();
    }
    format!("'{}'", value.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_back_what_was_exported() {
        let key = "it's $(odd) \"";
        let script =
            exports("http://127.0.0.1:81", key).unwrap() + "printenv E2B_API_KEY E2B_DOMAIN";
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("{key}\nlocalhost:81\n"));
    }
}
