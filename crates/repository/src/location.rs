//! How a repository is named: a folder, or `s3://bucket/prefix?option=value`.

use std::fmt;
use std::io;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use reqwest::Url;

/// The node tries again by itself, for much longer.
const RETRIES: usize = 2;
/// For one request, which carries one part of an upload at most.
const REQUEST_LIMIT: &str = "120s";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Folder(PathBuf),
    S3(Url),
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = || "expected a folder, or s3://BUCKET[/PREFIX]".to_owned();
        if !text.contains("://") {
            return if text.is_empty() { Err(expected()) } else { Ok(Self::Folder(text.into())) };
        }
        let mut url = Url::parse(text).map_err(|_| expected())?;
        if url.scheme() == "file" {
            return url.to_file_path().map(Self::Folder).map_err(|()| expected());
        }
        if url.scheme() != "s3" || url.host_str().is_none_or(str::is_empty) {
            return Err(expected());
        }
        if !url.username().is_empty() || url.port().is_some() {
            return Err("keys go in AWS_* variables, and a server in ?endpoint=URL".into());
        }
        for (name, value) in url.query_pairs() {
            match (&*name, &*value) {
                ("region", _) | ("addressing", "path" | "virtual") => {}
                ("endpoint", value) if parse_endpoint(value).is_ok() => {}
                _ => {
                    return Err(format!(
                        "`{name}={value}` is none of endpoint=URL, region=NAME, addressing=path|virtual"
                    ));
                }
            }
        }
        let prefix = url.path().trim_end_matches('/').to_owned();
        Path::from_url_path(&prefix).map_err(|error| error.to_string())?;
        url.set_path(&prefix);
        Ok(Self::S3(url))
    }
}

fn parse_endpoint(text: &str) -> io::Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| io::Error::other(format!("the S3 endpoint `{text}` is no HTTP URL")))
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3(url) => url.fmt(f),
        }
    }
}

impl Location {
    /// A client, and the prefix of every name. It sends nothing yet.
    pub(crate) fn open(&self) -> io::Result<(Arc<dyn ObjectStore>, Path)> {
        match self {
            Self::Folder(path) => {
                let prefix = Path::parse(path.to_string_lossy()).map_err(io::Error::other)?;
                Ok((Arc::new(LocalFileSystem::new().with_fsync(true)), prefix))
            }
            Self::S3(url) => {
                coppice_http::install_tls_provider();
                let prefix = Path::from_url_path(url.path()).map_err(io::Error::other)?;
                let s3 = crate::profile::apply(AmazonS3Builder::from_env(), |name| {
                    std::env::var(name).ok()
                })?;
                let s3 = configure(s3, url)?;
                // A host without CA certificates can still use plain HTTP.
                let without = Key::Client(ClientConfigKey::NoSystemCertificates);
                let s3 = s3.clone().build().or_else(|_| s3.with_config(without, "true").build())?;
                Ok((Arc::new(s3), prefix))
            }
        }
    }
}

/// The URL's options outrank the variables.
fn configure(mut s3: AmazonS3Builder, url: &Url) -> io::Result<AmazonS3Builder> {
    let bucket = url.host_str().unwrap_or_default();
    let option = |name| url.query_pairs().find(|(key, _)| key == name).map(|(_, it)| it.into());
    let variable = |key| s3.get_config_value(&key);
    let endpoint: Option<String> = option("endpoint")
        .or_else(|| variable(Key::S3Endpoint))
        .or_else(|| variable(Key::Endpoint));
    let is_virtual = option("addressing").map_or_else(
        || variable(Key::VirtualHostedStyleRequest).is_some_and(|it| it == "true" || it == "1"),
        |style| style == "virtual",
    );
    if let Some(endpoint) = endpoint {
        let mut endpoint = parse_endpoint(&endpoint)?;
        let host = endpoint.host_str().unwrap_or_default().to_owned();
        if is_virtual && !host.starts_with(&format!("{bucket}.")) {
            endpoint.set_host(Some(&format!("{bucket}.{host}"))).map_err(io::Error::other)?;
        }
        s3 = s3
            .with_allow_http(endpoint.scheme() == "http")
            .with_config(Key::S3Endpoint, endpoint.as_str().trim_end_matches('/'));
    }
    if let Some(region) = option("region") {
        s3 = s3.with_region(region);
    }
    let retry_timeout = Duration::from_secs(10);
    Ok(s3
        .with_bucket_name(bucket)
        // Objects are deleted one at a time anyway, and some servers lack the request for many.
        .with_disable_bulk_delete(true)
        .with_virtual_hosted_style_request(is_virtual)
        .with_config(Key::Client(ClientConfigKey::Timeout), REQUEST_LIMIT)
        .with_retry(RetryConfig { max_retries: RETRIES, retry_timeout, ..RetryConfig::default() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint(text: &str) -> Option<String> {
        let Ok(Location::S3(url)) = text.parse() else { panic!("{text}") };
        let variables = AmazonS3Builder::new().with_endpoint("https://other.example");
        configure(variables, &url).unwrap().get_config_value(&Key::S3Endpoint)
    }

    #[test]
    fn virtual_addressing_puts_the_bucket_in_the_host() {
        assert_eq!(endpoint("s3://b/p").unwrap(), "https://other.example");
        assert_eq!(endpoint("s3://b?endpoint=http://s.example:9/").unwrap(), "http://s.example:9");
        assert_eq!(endpoint("s3://b?addressing=virtual").unwrap(), "https://b.other.example");
    }

    #[test]
    fn mistakes_are_refused() {
        for text in
            ["", "gs://b", "s3://", "s3://k:s@b", "s3://b:9", "s3://b?x=1", "s3://b?endpoint=h:9"]
        {
            assert_eq!(text.parse::<Location>().ok(), None, "{text}");
        }
        assert_eq!("s3://b/p/".parse::<Location>(), "s3://b/p".parse());
    }
}
