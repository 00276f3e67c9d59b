//! The routes for containers, their images and private networks.

use coppice_protocol::api::{Network, Rename, SandboxInfo};
use coppice_protocol::images::{Commit, Image, TagImage};
use coppice_protocol::networks::{NewNetwork, PrivateNetwork, SetNetworks};
use reqwest::Method;

use crate::{Client, Lines, Result};

impl Client {
    /// By its name, or by the start of its ID.
    pub async fn container(&self, name: &str) -> Result<SandboxInfo> {
        self.node.call(self.get(&["containers", name])).await
    }

    /// The sandbox now and after each change. The stream ends when it ends, or leaves its node.
    pub async fn watch(&self, id: &str) -> Result<Lines<SandboxInfo>> {
        Ok(Lines::new(&self.node, self.node.send(self.get(&["sandboxes", id, "watch"])).await?))
    }

    pub async fn rename(&self, id: &str, name: String) -> Result<()> {
        self.send(self.post(&["sandboxes", id, "rename"], &Rename { name })).await
    }

    pub async fn commit(&self, id: &str, commit: &Commit) -> Result<Image> {
        self.node.call(self.post(&["sandboxes", id, "commit"], commit)).await
    }

    pub async fn images(&self) -> Result<Vec<Image>> {
        self.node.call(self.get(&["images"])).await
    }

    /// By a name, its ID or the start of that.
    pub async fn image(&self, name: &str) -> Result<Image> {
        let [image] = self.node.call(self.get(&["images"]).query(&[("name", name)])).await?;
        Ok(image)
    }

    pub async fn tag_image(&self, tag: &TagImage) -> Result<Image> {
        self.node.call(self.post(&["images", "tag"], tag)).await
    }

    pub async fn remove_image(&self, name: &str) -> Result<()> {
        self.send(self.node.request(Method::DELETE, &["images"]).query(&[("name", name)])).await
    }

    pub async fn create_network(&self, new: &NewNetwork) -> Result<PrivateNetwork> {
        self.node.call(self.post(&["networks"], new)).await
    }

    pub async fn networks(&self) -> Result<Vec<PrivateNetwork>> {
        self.node.call(self.get(&["networks"])).await
    }

    pub async fn network(&self, id_or_name: &str) -> Result<PrivateNetwork> {
        self.node.call(self.get(&["networks", id_or_name])).await
    }

    pub async fn remove_network(&self, id_or_name: &str) -> Result<()> {
        self.send(self.node.request(Method::DELETE, &["networks", id_or_name])).await
    }

    pub async fn set_networks(&self, id: &str, networks: &SetNetworks) -> Result<()> {
        self.send(self.node.request(Method::PUT, &["sandboxes", id, "networks"]).json(networks))
            .await
    }

    pub async fn set_egress(&self, id: &str, policy: &Network) -> Result<()> {
        self.send(self.node.request(Method::PUT, &["sandboxes", id, "network"]).json(policy)).await
    }
}
