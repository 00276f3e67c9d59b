//! Reads `multipart/form-data` in constant memory.

use std::io::{self, BufRead, ErrorKind, Read};

use memchr::memmem::Finder;

use super::BLOCK;

const MAX_HEADERS: usize = 16 << 10;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Part {
    pub name: String,
    pub filename: String,
}

/// As a reader, it gives the content of the current part.
pub struct Multipart<R> {
    source: R,
    delimiter: Finder<'static>,
    buffer: Vec<u8>,
    /// How much of the buffer has been consumed.
    start: usize,
}

fn malformed(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("malformed multipart body: {why}"))
}

impl<R: BufRead> Multipart<R> {
    pub fn new(source: R, content_type: &str) -> io::Result<Self> {
        let boundary = parameter(content_type, "boundary").filter(|text| !text.is_empty());
        let delimiter = format!("\r\n--{}", boundary.ok_or_else(|| malformed("no boundary"))?);
        // The first delimiter need not follow a line break.
        let buffer = b"\r\n".into();
        Ok(Self { source, delimiter: Finder::new(&delimiter).into_owned(), buffer, start: 0 })
    }

    /// Skips what is left of the current part, and reads the headers of the next.
    pub fn next_part(&mut self) -> io::Result<Option<Part>> {
        while let count @ 1.. = self.fill_buf()?.len() {
            self.consume(count);
        }
        self.consume(self.delimiter.needle().len());
        loop {
            let rest = &self.buffer[self.start..];
            if rest.starts_with(b"--") {
                return Ok(None);
            }
            if let Some(end) = memchr::memmem::find(rest, b"\r\n\r\n") {
                let headers = str::from_utf8(&rest[..end]).map_err(|_| malformed("not UTF-8"))?;
                let part = parse_headers(headers);
                self.consume(end + 4);
                return Ok(Some(part));
            }
            if rest.len() > MAX_HEADERS {
                return Err(malformed("the headers of a part are too long"));
            }
            self.refill()?;
        }
    }

    fn refill(&mut self) -> io::Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let more = self.source.fill_buf()?;
        let count = more.len().min(BLOCK);
        if count == 0 {
            return Err(malformed("it ends before its last boundary"));
        }
        self.buffer.extend_from_slice(&more[..count]);
        self.source.consume(count);
        Ok(())
    }
}

impl<R: BufRead> BufRead for Multipart<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let count = loop {
            let rest = &self.buffer[self.start..];
            // Without a match, the tail may still be the beginning of a delimiter.
            let safe = rest.len().saturating_sub(self.delimiter.needle().len());
            match self.delimiter.find(rest) {
                Some(end) => break end,
                None if safe > 0 => break safe,
                None => self.refill()?,
            }
        };
        Ok(&self.buffer[self.start..][..count])
    }

    fn consume(&mut self, count: usize) {
        self.start += count;
    }
}

impl<R: BufRead> Read for Multipart<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

fn parse_headers(headers: &str) -> Part {
    let mut fields = headers.split("\r\n").filter_map(|line| line.split_once(':'));
    let found = fields.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"));
    let get = |name| found.and_then(|(_, value)| parameter(value, name)).unwrap_or_default();
    let filename = get("filename").replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r");
    Part { name: get("name"), filename }
}

/// One parameter of a header such as `form-data; name="a"; filename=b`.
fn parameter(header: &str, wanted: &str) -> Option<String> {
    let mut rest = header;
    loop {
        let (name, after) = rest.split_once(';')?.1.split_once('=')?;
        let mut value = String::new();
        if let Some(quoted) = after.strip_prefix('"') {
            let mut chars = quoted.chars();
            loop {
                match chars.next()? {
                    '"' => break,
                    '\\' if chars.as_str().starts_with(['\\', '"']) => value.extend(chars.next()),
                    other => value.push(other),
                }
            }
            rest = chars.as_str();
        } else {
            value += after.split(';').next()?.trim();
            rest = after;
        }
        if name.trim().eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &[u8] = b"--B\r\nContent-Disposition: form-data; name=\"file\"; \
        filename=\"/a;b/%22\xc3\xa9\\\\\"\r\nContent-Type: text/plain\r\n\r\none\r\n--A\r\n-\
        \r\n--B\r\ncontent-disposition: form-data; name=other\r\n\r\n\r\n--B--";

    fn parts(body: &[u8], step: usize) -> io::Result<Vec<(String, String, String)>> {
        let source = io::BufReader::with_capacity(step, body);
        let mut multipart = Multipart::new(source, "multipart/form-data; boundary=\"B\"")?;
        let mut parts = Vec::new();
        while let Some(part) = multipart.next_part()? {
            parts.push((part.name, part.filename, io::read_to_string(&mut multipart)?));
        }
        Ok(parts)
    }

    #[test]
    fn parts_are_the_same_however_the_body_is_cut() {
        let expected = [("file", "/a;b/\"é\\", "one\r\n--A\r\n-"), ("other", "", "")];
        let expected = expected.map(|(a, b, c)| (a.into(), b.into(), c.into()));
        for step in 1..=BODY.len() {
            assert_eq!(parts(BODY, step).unwrap(), expected, "{step} bytes at a time");
        }
    }

    #[test]
    fn a_body_that_stops_early_is_an_error() {
        for length in 0..BODY.len() {
            assert_eq!(parts(&BODY[..length], 7).unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }
}
