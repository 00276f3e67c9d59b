//! The routes for recordings of the network.

use coppice_protocol::egress::{RecordedAnswer, Recording};
use reqwest::{Body, Method};

use crate::{Chunks, Client, Result};

impl Client {
    pub async fn recordings(&self) -> Result<Vec<Recording>> {
        self.pages(|| self.get(&["recordings"])).await
    }

    pub async fn recorded(&self, name: &str) -> Result<Vec<RecordedAnswer>> {
        self.pages(|| self.get(&["recordings", name, "requests"])).await
    }

    /// As a tar.
    pub async fn export_recording(&self, name: &str) -> Result<Chunks> {
        self.chunks(self.get(&["recordings", name, "export"])).await
    }

    pub async fn import_recording(&self, name: &str, tar: Body) -> Result<Recording> {
        let request = self.node.request(Method::POST, &["recordings", name, "import"]);
        self.node.json(self.node.send_duplex(request.body(tar)).await?).await
    }

    pub async fn remove_recording(&self, name: &str) -> Result<()> {
        self.send(self.node.request(Method::DELETE, &["recordings", name])).await
    }
}
