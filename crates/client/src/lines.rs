//! Answers that are a stream of JSON values, one a line.

use std::marker::PhantomData;

use bytes::BytesMut;
use coppice_protocol::envd::connect::MAX_MESSAGE;
use reqwest::Response;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::transport::Transport;

pub struct Lines<T> {
    transport: Transport,
    response: Response,
    buffer: BytesMut,
    values: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Lines<T> {
    pub(crate) fn new(transport: &Transport, response: Response) -> Self {
        Self {
            transport: transport.clone(),
            response,
            buffer: BytesMut::new(),
            values: PhantomData,
        }
    }

    /// It loses nothing when it is cancelled.
    pub async fn next(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                let value = serde_json::from_slice(&self.buffer.split_to(end + 1));
                return value.map(Some).map_err(|error| self.transport.malformed(error));
            } else if self.buffer.len() > MAX_MESSAGE {
                return Err(self.transport.malformed("a line is too long"));
            }
            let Some(chunk) = self.transport.chunk(&mut self.response).await? else {
                return Ok(None);
            };
            self.buffer.extend_from_slice(&chunk);
        }
    }
}
