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

/// How the sender writes a file name between quotes. No header says so, but the boundary tells.
#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    /// The HTML standard's way, of browsers, Node.js, Deno and curl, whose boundaries begin with
    /// dashes: `%22`, `%0A` and `%0D`, and a backslash is itself.
    Html,
    /// The way of httpx, and so of the Python SDK: `%22`, the same for every control character but
    /// ESC, and a doubled backslash. It also covers MIME's quoted strings.
    Httpx,
}

/// As a reader, it gives the content of the current part.
pub struct Multipart<R> {
    source: R,
    delimiter: Finder<'static>,
    quoting: Quoting,
    buffer: Vec<u8>,
    /// How much of the buffer has been consumed.
    start: usize,
}

fn malformed(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("malformed multipart body: {why}"))
}

impl<R: BufRead> Multipart<R> {
    pub fn new(source: R, content_type: &str) -> io::Result<Self> {
        let boundary = parameter(content_type, "boundary", Quoting::Httpx);
        let boundary =
            boundary.filter(|text| !text.is_empty()).ok_or_else(|| malformed("no boundary"))?;
        let quoting = if boundary.starts_with('-') { Quoting::Html } else { Quoting::Httpx };
        let delimiter = Finder::new(&format!("\r\n--{boundary}")).into_owned();
        // The first delimiter need not follow a line break.
        Ok(Self { source, delimiter, quoting, buffer: b"\r\n".into(), start: 0 })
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
                let part = parse_headers(headers, self.quoting);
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
            let length = self.delimiter.needle().len();
            // Without a match, the tail may still be the beginning of a delimiter.
            let safe = rest.len().saturating_sub(length);
            match self.delimiter.find(rest).map(|end| (end, &rest[end + length..])) {
                Some((end @ 1.., _)) => break end,
                Some((_, [b'-', b'-', ..] | [b'\r', b'\n', ..] | [b' ' | b'\t', ..])) => break 0,
                // A line that only begins like a delimiter is content.
                Some((_, [_, _, ..])) => break length,
                None if safe > 0 => break safe,
                _ => self.refill()?,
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

fn parse_headers(headers: &str, quoting: Quoting) -> Part {
    let mut fields = headers.split("\r\n").filter_map(|line| line.split_once(':'));
    let found = fields.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"));
    let get = |name| found.and_then(|(_, value)| parameter(value, name, quoting));
    // No sender escapes the percent sign itself, so only what this one does escape is decoded.
    let escaped = (1..=b'"').filter(|byte| match quoting {
        Quoting::Html => b"\"\r\n".contains(byte),
        Quoting::Httpx => !b"\x1b !".contains(byte),
    });
    let filename = escaped.fold(get("filename").unwrap_or_default(), |name, byte| {
        name.replace(&format!("%{byte:02X}"), &char::from(byte).to_string())
    });
    Part { name: get("name").unwrap_or_default(), filename }
}

/// One parameter of a header such as `form-data; name="a"; filename=b`.
fn parameter(header: &str, wanted: &str, quoting: Quoting) -> Option<String> {
    // Whether a backslash escapes the first character of what follows it.
    let escapes = |next: &str| match (quoting, next.strip_prefix('"')) {
        (Quoting::Httpx, _) => next.starts_with(['\\', '"']),
        // curl before 7.81 wrote a quote so. One that ends the parameter is the closing quote.
        (Quoting::Html, after) => after.is_some_and(|it| !it.is_empty() && !it.starts_with(';')),
    };
    let mut rest = header;
    loop {
        let (name, after) = rest.split_once(';')?.1.split_once('=')?;
        let mut value = String::new();
        if let Some(quoted) = after.strip_prefix('"') {
            let mut chars = quoted.chars();
            loop {
                match chars.next()? {
                    '"' => break,
                    '\\' if escapes(chars.as_str()) => value.extend(chars.next()),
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
        filename=\"/a;b/%22\xc3\xa9\\\\\"\r\nContent-Type: text/plain\r\n\r\none\r\n--A\r\n--Bx\r\n--B-\r\n-\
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
        let expected =
            [("file", "/a;b/\"é\\", "one\r\n--A\r\n--Bx\r\n--B-\r\n-"), ("other", "", "")];
        let expected = expected.map(|(a, b, c)| (a.into(), b.into(), c.into()));
        for step in 1..=BODY.len() {
            assert_eq!(parts(BODY, step).unwrap(), expected, "{step} bytes at a time");
        }
    }

    #[test]
    fn a_name_is_read_as_its_sender_wrote_it() {
        for (boundary, sent, meant) in [
            ("0f3a", r"a\\\\b%22%09%1B%20%0a%0D\\", "a\\\\b\"\t%1B%20%0a\r\\"),
            ("0f3a", r#"a\"; b"#, "a\"; b"),
            ("----7447", "a\\\\b%22%09\t%0A\\", "a\\\\b\"%09\t\n\\"),
            ("----7447", r#"a\"b"#, "a\"b"),
        ] {
            let body = format!(
                "--{boundary}\r\nContent-Disposition: form-data; filename=\"{sent}\"\r\n\r\n"
            );
            let content_type = format!("multipart/form-data; boundary={boundary}");
            let mut multipart = Multipart::new(body.as_bytes(), &content_type).unwrap();
            assert_eq!(multipart.next_part().unwrap().unwrap().filename, meant);
        }
    }

    #[test]
    fn a_body_that_stops_early_is_an_error() {
        for length in 0..BODY.len() {
            assert_eq!(parts(&BODY[..length], 7).unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }
}
