//! Images in the repository and in registries, and the node's storage.

use coppice_protocol::storage::{
    Collect, Collected, Convert, Converted, NodeStorage, Push, Pushed,
};

use crate::{Client, Result};

impl Client {
    pub async fn convert(&self, convert: &Convert) -> Result<Converted> {
        self.node.call(self.post(&["images", "convert"], convert)).await
    }

    pub async fn push(&self, push: &Push) -> Result<Pushed> {
        self.node.call(self.post(&["images", "push"], push)).await
    }

    pub async fn storage(&self) -> Result<NodeStorage> {
        self.node.call(self.get(&["node", "storage"])).await
    }

    pub async fn collect(&self, collect: &Collect) -> Result<Collected> {
        self.node.call(self.post(&["node", "gc"], collect)).await
    }
}
