//! `GET /files`.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use hyper::HeaderMap;
use hyper::header::{self, HeaderName};

use super::{BLOCK, blocking, lookup_failed, open_regular};
use crate::server::http::{self, Failure, Response};

/// The answer, as far as one visit to the file can tell it.
pub struct Opened {
    status: u16,
    headers: Vec<(HeaderName, String)>,
    first: Bytes,
    rest: Option<Take<File>>,
}

pub async fn download(path: PathBuf, request: &HeaderMap) -> Result<Response, Failure> {
    let request = request.clone();
    let open = move || open(&path, &request).map_err(|error| lookup_failed("read", &path, error));
    Ok(respond(blocking(open).await??))
}

pub fn respond(Opened { status, headers, first, rest }: Opened) -> Response {
    let mut response = match rest {
        None => http::whole(status, first),
        Some(rest) => {
            let rest = stream::try_unfold(rest, |mut file| async move {
                let read = blocking(move || read_block(&mut file).map(|block| (block, file)));
                let (block, file) = read.await.map_err(io::Error::other)??;
                Ok((!block.is_empty()).then_some((block, file)))
            });
            http::streamed(status, stream::iter([Ok(first)]).chain(rest))
        }
    };
    let headers = headers.into_iter().filter_map(|(name, value)| Some((name, value.parse().ok()?)));
    response.headers_mut().extend(headers.collect::<HeaderMap>());
    response
}

pub fn open(path: &Path, request: &HeaderMap) -> io::Result<Opened> {
    let (mut file, metadata) = open_regular(path, File::options().read(true))?;
    let size = metadata.len();
    let mut headers = vec![
        (header::CONTENT_TYPE, "application/octet-stream".into()),
        (header::ACCEPT_RANGES, "bytes".into()),
    ];
    // The formatter panics on a time outside the years 1970 to 9999.
    let modified = metadata.modified()?.min(SystemTime::now()).max(SystemTime::UNIX_EPOCH);
    let modified = httpdate::HttpDate::from(modified);
    headers.push((header::LAST_MODIFIED, modified.to_string()));
    let date =
        |name| http::header(request, name).map(|text| text.parse::<httpdate::HttpDate>().ok());
    if date(header::IF_MODIFIED_SINCE).flatten().is_some_and(|since| modified <= since) {
        return Ok(Opened { status: 304, headers, first: Bytes::new(), rest: None });
    }

    let unchanged = date(header::IF_RANGE).is_none_or(|date| date == Some(modified));
    let range = http::header(request, header::RANGE).filter(|_| unchanged && size > 0);
    let (status, length) = match range.and_then(|range| parse_range(range, size)) {
        // The files of `/proc` claim to be empty.
        None => (200, (size > 0).then_some(size)),
        Some(range) if range.is_empty() => {
            headers.push((header::CONTENT_RANGE, format!("bytes */{size}")));
            (416, Some(0))
        }
        Some(Range { start, end }) => {
            headers.push((header::CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1)));
            file.seek(SeekFrom::Start(start))?;
            (206, Some(end - start))
        }
    };
    let mut file = file.take(length.unwrap_or(u64::MAX));
    let first = read_block(&mut file)?;
    let rest = (first.len() == BLOCK).then_some(file);
    if let Some(length) = length.filter(|_| rest.is_some()) {
        headers.push((header::CONTENT_LENGTH, length.to_string()));
    }
    Ok(Opened { status, headers, first, rest })
}

fn read_block(file: &mut Take<File>) -> io::Result<Bytes> {
    let mut block = vec![0; usize::try_from(file.limit()).map_or(BLOCK, |left| left.min(BLOCK))];
    let mut filled = 0;
    while let count @ 1.. = file.read(&mut block[filled..])? {
        filled += count;
    }
    block.truncate(filled);
    Ok(block.into())
}

/// The one range that a header asks for, empty if it lies past the end. Any other header may be
/// ignored, and gives `None`.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", suffix) => Some(size.saturating_sub(suffix.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then_some(first..last.saturating_add(1).min(size))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_cut_to_the_file() {
        assert_eq!(parse_range("bytes=2-4", 10), Some(2..5));
        assert_eq!(parse_range("bytes=2-18446744073709551615", 10), Some(2..10));
        assert_eq!(parse_range("bytes=7-", 10), Some(7..10));
        assert_eq!(parse_range("bytes=-30", 10), Some(0..10));
        assert!(parse_range("bytes=10-", 10).unwrap().is_empty());
        for ignored in ["bytes=4-2", "bytes=0-1,3-4", "lines=1-2", "bytes=-"] {
            assert_eq!(parse_range(ignored, 10), None);
        }
    }

    #[test]
    fn a_file_that_claims_to_be_empty_is_read_anyway() {
        let opened = open(Path::new("/proc/self/status"), &HeaderMap::new()).unwrap();
        assert!(opened.first.starts_with(b"Name:"));
    }
}
