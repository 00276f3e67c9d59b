//! The Connect protocol: error codes, and the frames of a stream.

use std::fmt;

use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The content type of both bodies of a unary call.
pub const UNARY_TYPE: &str = "application/json";
/// The content type of both bodies of a streaming call.
pub const STREAM_TYPE: &str = "application/connect+json";
/// Limits the call, in milliseconds. On `Start` it limits the command too.
pub const TIMEOUT_HEADER: &str = "connect-timeout-ms";
/// The seconds of silence after which a stream sends a keepalive.
pub const KEEPALIVE_HEADER: &str = "keepalive-ping-interval";
/// The size of the largest message, in bytes of JSON.
pub const MAX_MESSAGE: usize = 32 << 20;

const HEADER_LEN: usize = 5;
const MESSAGE_FLAG: u8 = 0;
const END_FLAG: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Canceled,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Unimplemented,
    Internal,
    Unavailable,
    Unauthenticated,
    #[serde(other)]
    Unknown,
}

impl Code {
    /// The status of a unary call that fails with this code.
    pub fn http_status(self) -> u16 {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition => 400,
            Self::Unauthenticated => 401,
            Self::PermissionDenied => 403,
            Self::NotFound => 404,
            Self::AlreadyExists => 409,
            Self::ResourceExhausted => 429,
            Self::Canceled => 499,
            Self::Internal | Self::Unknown => 500,
            Self::Unimplemented => 501,
            Self::Unavailable => 503,
            Self::DeadlineExceeded => 504,
        }
    }
}

/// Why a call failed: the body of a unary answer, or part of a stream's last frame.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    #[serde(default)]
    pub message: String,
}

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

#[derive(Serialize, Deserialize)]
struct End {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

/// One frame that holds `message`.
pub fn encode(message: &impl Serialize) -> Bytes {
    frame(MESSAGE_FLAG, message)
}

/// The frame that ends a response, cleanly or with an error.
pub fn encode_end(error: Option<Error>) -> Bytes {
    frame(END_FLAG, &End { error })
}

fn frame(flag: u8, message: &impl Serialize) -> Bytes {
    let mut frame = vec![flag; HEADER_LEN];
    serde_json::to_writer(&mut frame, message).expect("wire types have a JSON form");
    // A length that does not fit is over every reader's limit either way.
    let length = u32::try_from(frame.len() - HEADER_LEN).unwrap_or(u32::MAX);
    frame[1..HEADER_LEN].copy_from_slice(&length.to_be_bytes());
    frame.into()
}

/// Parses the JSON of one message.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json)
        .map_err(|error| Error::new(Code::InvalidArgument, format!("malformed message: {error}")))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame<T> {
    Message(T),
    /// The end of a response, with its error if it failed.
    End(Option<Error>),
}

/// Cuts a body into frames, however it arrives.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: BytesMut,
}

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Whether a body that ends here ends between two frames.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// The next frame, or `None` until all of it has been pushed.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<Frame<T>>, Error> {
        let Some(&[flag, length @ ..]) = self.buffer.first_chunk::<HEADER_LEN>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        let invalid = |message| Err(Error::new(Code::InvalidArgument, message));
        if flag != MESSAGE_FLAG && flag != END_FLAG {
            return invalid(format!("unsupported frame flags {flag:#04x}"));
        }
        if length > MAX_MESSAGE {
            return invalid(format!("a frame of {length} bytes is over the limit, {MAX_MESSAGE}"));
        }
        if self.buffer.len() < HEADER_LEN + length {
            return Ok(None);
        }
        self.buffer.advance(HEADER_LEN);
        let json = self.buffer.split_to(length);
        Ok(Some(match flag {
            END_FLAG => Frame::End(parse::<End>(&json)?.error),
            _ => Frame::Message(parse(&json)?),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_arriving_byte_by_byte() {
        let error = Error::new(Code::NotFound, "gone");
        let mut decoder = Decoder::default();
        let mut frames = Vec::new();
        for byte in [encode(&7), encode_end(Some(error.clone()))].concat() {
            decoder.push(&[byte]);
            frames.extend(decoder.pop::<u8>().unwrap());
        }
        assert_eq!(frames, [Frame::Message(7), Frame::End(Some(error))]);
        assert!(decoder.is_empty());
        assert_eq!(encode_end(None), b"\x02\0\0\0\x02{}"[..]);
    }

    #[test]
    fn huge_and_compressed_frames_are_refused_by_their_header() {
        for header in [b"\0\xff\xff\xff\xff", b"\x01\0\0\0\x02"] {
            let mut decoder = Decoder::default();
            decoder.push(header);
            assert_eq!(decoder.pop::<u8>().unwrap_err().code, Code::InvalidArgument);
        }
    }
}
