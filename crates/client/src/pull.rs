//! Making templates from images. The node answers with a stream of events, one a line.

use coppice_protocol::envd::connect::MAX_MESSAGE;
use coppice_protocol::templates::{Pull, PullEvent, Template};
use reqwest::{Body, Method, Response};

use crate::{Client, Error, Result};

impl Client {
    /// Has the node pull from a registry. `progress` gets a step, and bytes done and in all.
    pub async fn pull(
        &self,
        pull: &Pull,
        progress: impl FnMut(&str, u64, u64),
    ) -> Result<Template> {
        let request = self.post(&["templates", "pull"], pull);
        self.follow(self.node.send(request).await?, progress).await
    }

    /// Sends the node an image, in the form that `coppice-image` exports.
    pub async fn import(
        &self,
        pull: &Pull,
        image: impl Into<Body>,
        progress: impl FnMut(&str, u64, u64),
    ) -> Result<Template> {
        let request = self.node.request(Method::POST, &["templates", "import"]);
        let query = Pull { credentials: None, ..pull.clone() };
        self.follow(self.node.send_duplex(request.query(&query).body(image)).await?, progress).await
    }

    async fn follow(
        &self,
        mut response: Response,
        mut progress: impl FnMut(&str, u64, u64),
    ) -> Result<Template> {
        let mut line = Vec::new();
        while let Some(chunk) = self.node.chunk(&mut response).await? {
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(piece);
                if !line.ends_with(b"\n") && line.len() <= MAX_MESSAGE {
                    continue;
                }
                match serde_json::from_slice(&line).map_err(|error| self.node.malformed(error))? {
                    PullEvent::Progress { step, done, total } => progress(&step, done, total),
                    PullEvent::Done(template) => return Ok(*template),
                    PullEvent::Error(error) => {
                        return Err(Error::Status { status: error.code, message: error.message });
                    }
                }
                line.clear();
            }
        }
        Err(self.node.broken("the answer ended before the template was ready"))
    }
}
