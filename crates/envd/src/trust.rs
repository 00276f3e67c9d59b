//! Makes the guest's programs trust the CA of the node's egress gateway.
//!
//! The CA goes where `update-ca-certificates` would put it, on the disk. A mount over the bundle
//! would break that program, and variables alone would not outlast `sudo`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use coppice_protocol::control::Trust;

use crate::accounts::read_text;

/// Each system's bundle, and the file from which it would get the CA again if it were made anew:
/// Debian's and Alpine's, Fedora's, and SUSE's.
const STORES: [(&str, &str); 3] = [
    ("/etc/ssl/certs/ca-certificates.crt", "/usr/local/share/ca-certificates/coppice-egress.crt"),
    ("/etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/ca-trust/source/anchors/coppice-egress.crt"),
    ("/etc/ssl/ca-bundle.pem", "/etc/pki/trust/anchors/coppice-egress.crt"),
];
const APT_PATH: &str = "/etc/apt/apt.conf.d/00coppice-egress";
const APT_SETTING: &str = "Acquire::Check-Valid-Until \"false\";\n";
/// Each names a bundle, for programs that would otherwise use one of their own.
const VARIABLES: [&str; 12] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
];

/// What is in force, with its entry of [`STORES`].
#[derive(Default)]
pub struct Trusted(Option<(Trust, (&'static str, &'static str))>);

impl Trusted {
    pub fn set(&mut self, wanted: Option<Trust>) -> io::Result<()> {
        if self.0.as_ref().map(|(trust, _)| trust) == wanted.as_ref() {
            return Ok(());
        }
        if let Some((old, store)) = self.0.take() {
            remove(&old, store)?;
        }
        let Some(trust) = wanted else { return Ok(()) };
        let found = STORES.into_iter().find(|(bundle, _)| Path::new(bundle).is_file());
        let (trust, store) = self.0.insert((trust, found.unwrap_or(STORES[0])));
        add(trust, *store)
    }

    /// They take the place of the sandbox's own, which would name a bundle without the CA.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let bundles = self.0.iter().map(|&(_, (bundle, _))| bundle);
        bundles.flat_map(|bundle| VARIABLES.map(|name| (name.into(), bundle.into()))).collect()
    }
}

fn add(trust: &Trust, (bundle, anchor): (&str, &str)) -> io::Result<()> {
    if trust.has_old_indexes && Path::new("/etc/apt").is_dir() {
        write(APT_PATH, APT_SETTING, false)?;
    }
    // A disk that is booted again has it already.
    if read_text(anchor) != trust.certificate {
        let is_ended = !Path::new(bundle).is_file() || ends_line(bundle)?;
        write(bundle, &format!("{}{}", if is_ended { "" } else { "\n" }, trust.certificate), true)?;
        write(anchor, &trust.certificate, false)?;
    }
    Ok(())
}

fn ends_line(path: &str) -> io::Result<bool> {
    let (file, mut last) = (File::open(path)?, [b'\n']);
    file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
    Ok(last == [b'\n'])
}

/// The guest's root may have put a pipe at `path`, whose opening must not wait.
fn write(path: &str, text: &str, appends: bool) -> io::Result<()> {
    Path::new(path).parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut options = File::options();
    options.create(true).write(true).append(appends).truncate(!appends);
    options.custom_flags(libc::O_NONBLOCK).open(path)?.write_all(text.as_bytes())
}

/// Also takes away what `update-ca-certificates` has made of the CA meanwhile.
fn remove(trust: &Trust, (bundle, anchor): (&str, &str)) -> io::Result<()> {
    let links = Path::new(bundle).parent().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let is_ours = |link: &std::path::PathBuf| {
        fs::read_link(link).is_ok_and(|to| to.file_stem().is_some_and(|it| it == "coppice-egress"))
    };
    links.map(|entry| entry.path()).filter(is_ours).try_for_each(fs::remove_file)?;
    let _ = [anchor, APT_PATH].map(fs::remove_file);
    let Some(all) = Path::new(bundle).is_file().then(|| fs::read(bundle)).transpose()? else {
        return Ok(());
    };
    let Some(at) = memchr::memmem::find(&all, trust.certificate.as_bytes()) else { return Ok(()) };
    match [&all[..at], &all[at + trust.certificate.len()..]].concat() {
        rest if rest.is_empty() => fs::remove_file(bundle),
        rest => fs::write(bundle, rest),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ca_is_added_once_and_taken_away_with_its_links() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| format!("{}/{name}", folder.path().display());
        let (bundle, anchor) = (path("bundle"), path("anchors/coppice-egress.crt"));
        let trust = Trust { certificate: "ours\n".into(), has_old_indexes: false };
        fs::write(&bundle, "theirs").unwrap();
        add(&trust, (&bundle, &anchor)).and(add(&trust, (&bundle, &anchor))).unwrap();
        assert_eq!(read_text(&bundle), "theirs\nours\n");
        std::os::unix::fs::symlink(&anchor, path("coppice-egress.pem")).unwrap();
        std::os::unix::fs::symlink("coppice-egress.pem", path("12345678.0")).unwrap();
        remove(&trust, (&bundle, &anchor)).unwrap();
        assert_eq!(read_text(&bundle), "theirs\n");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
