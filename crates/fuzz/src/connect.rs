//! A Connect stream gives the same frames however it is cut, and they survive being sent on.

use coppice_protocol::envd::connect::{Code, Decoder, Error, Frame, encode, encode_end};
use coppice_protocol::envd::process::{
    End, Event, EventResponse, Input, Output, Selector, StartRequest, StreamInputRequest,
};
use serde::{Serialize, de::DeserializeOwned};

pub fn run(input: &[u8]) -> bool {
    check::<EventResponse>(input)
        | check::<StreamInputRequest>(input)
        | check::<StartRequest>(input)
}

fn check<T: Serialize + DeserializeOwned>(body: &[u8]) -> bool {
    let whole = relay::<T>([body]);
    assert_eq!(relay::<T>(body.chunks(1)), whole);
    let size = 2 + usize::from(body.last().copied().unwrap_or(0) % 64);
    assert_eq!(relay::<T>(body.chunks(size)), whole);
    let (frames, end) = whole;
    assert_eq!(relay::<T>([&frames[..]]), (frames.clone(), Ok(true)));
    end == Ok(true)
}

/// The frames encoded again, and then the error, or whether the body ends between frames.
fn relay<'a, T: Serialize + DeserializeOwned>(
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> (Vec<u8>, Result<bool, Error>) {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for piece in pieces {
        decoder.push(piece);
        while let Some(frame) = decoder.pop::<T>().transpose() {
            match frame {
                Ok(Frame::Message(message)) => frames.extend(encode(&message)),
                Ok(Frame::End(error)) => frames.extend(encode_end(error)),
                Err(error) => return (frames, Err(error)),
            }
        }
    }
    (frames, Ok(decoder.is_empty()))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let event = |event| encode(&EventResponse { event });
    let output = [
        event(Event::Start { pid: 7 }),
        event(Event::Data(Output::Stdout(b"one\n\xff".into()))),
        event(Event::End(End { exit_code: -1, status: "signal: killed".into(), ..End::default() })),
        encode_end(None),
    ];
    let input = [
        encode(&StreamInputRequest::Start { process: Selector::Tag("shell".into()) }),
        encode(&StreamInputRequest::Data { input: Input::Pty(b"ls\r".into()) }),
    ];
    let failure = encode_end(Some(Error::new(Code::NotFound, "no such process")));
    vec![output.concat(), input.concat(), failure.into(), encode(&StartRequest::default()).into()]
}
