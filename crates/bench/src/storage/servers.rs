//! A registry and an S3 server.

use std::path::Path;

use anyhow::{Context, Result};
use tokio::process::Command;

use super::link::Link;
pub use crate::programs::{Server, output};

pub const S3_KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "coppice-bench"), ("AWS_SECRET_ACCESS_KEY", "coppice-bench")];

impl Server {
    pub async fn registry(scratch: &Path) -> Result<Self> {
        Self::start(scratch, |folder, address| {
            let (config, storage) = (folder.join("config.yml"), folder.join("storage"));
            let settings = serde_json::json!({
                "version": "0.1",
                "log": {"level": "error", "accesslog": {"disabled": true}},
                "storage": {"filesystem": {"rootdirectory": storage}},
                "http": {"addr": address},
            });
            std::fs::write(&config, settings.to_string())?;
            let mut command = Command::new("docker-registry");
            command.arg("serve").arg(config).env("OTEL_TRACES_EXPORTER", "none");
            Ok(command)
        })
        .await
    }
}

/// MinIO, with one bucket.
pub struct S3 {
    server: Server,
    link: Link,
}

impl S3 {
    pub async fn start(scratch: &Path) -> Result<Self> {
        let server = Server::start(scratch, |folder, address| {
            std::fs::create_dir_all(folder.join("data/bench"))?;
            let mut command = Command::new("minio");
            command.args(["server", "--quiet", "--address", &address.to_string()]);
            command.arg("--certs-dir").arg(folder).arg(folder.join("data"));
            command.env("MINIO_ROOT_USER", S3_KEYS[0].1).env("MINIO_ROOT_PASSWORD", S3_KEYS[1].1);
            command.env("MINIO_BROWSER", "off").env("MINIO_UPDATE", "off");
            Ok(command)
        });
        let server = server.await?;
        // It listens a moment before it answers.
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        Ok(Self { link: Link::to(server.address).await?, server })
    }

    pub fn url(&self) -> String {
        format!("s3://bench/layers?endpoint=http://{}&addressing=path", self.link.address)
    }

    /// As the server's own disk has it.
    pub async fn stored_mib(&self) -> Result<f64> {
        let said = output("du", &[&"-sk", &self.server.folder.path().join("data/bench")]).await?;
        Ok(said.split_whitespace().next().context("du said nothing")?.parse::<f64>()? / 1024.0)
    }
}
