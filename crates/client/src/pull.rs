//! Pulling images, and making templates of them. The node answers with a stream of events, one a line.

use coppice_protocol::images::{Image, PullImage};
use coppice_protocol::templates::{Pull, PullEvent, Template};
use reqwest::{Body, Method, Response};

use crate::{Client, Error, Lines, Result};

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

    /// Has the node keep a registry's image among the key's named images.
    pub async fn pull_image(
        &self,
        pull: &PullImage,
        progress: impl FnMut(&str, u64, u64),
    ) -> Result<Image> {
        match self
            .last_event(self.node.send(self.post(&["images", "pull"], pull)).await?, progress)
            .await?
        {
            PullEvent::Image(image) => Ok(*image),
            _ => Err(self.node.malformed("it has no image")),
        }
    }

    async fn follow(
        &self,
        response: Response,
        progress: impl FnMut(&str, u64, u64),
    ) -> Result<Template> {
        match self.last_event(response, progress).await? {
            PullEvent::Done(template) => Ok(*template),
            _ => Err(self.node.malformed("it has no template")),
        }
    }

    async fn last_event(
        &self,
        response: Response,
        mut progress: impl FnMut(&str, u64, u64),
    ) -> Result<PullEvent> {
        let mut events = Lines::new(&self.node, response);
        loop {
            match events.next().await? {
                Some(PullEvent::Progress { step, done, total }) => progress(&step, done, total),
                Some(PullEvent::Error(error)) => {
                    return Err(Error::Status { status: error.code, message: error.message });
                }
                Some(last) => return Ok(last),
                None => {
                    return Err(self.node.broken("the answer ended before the template was ready"));
                }
            }
        }
    }
}
