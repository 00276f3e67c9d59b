//! The entries of a tar stream.
//!
//! The `tar` crate decodes single headers here. Its own reader would not do for layers: it holds
//! extension headers of any size in memory, splits binary PAX values at newlines, and knows no PAX
//! sparse files.

use std::collections::BTreeMap;
use std::io::{self, Read};

use coppice_ext4::{Attributes, Time};
use tar::{EntryType, Header};

use crate::blob::Exact;
use crate::error::{Error, Result};
use crate::sparse::Map;

pub const RECORD: usize = 512;
/// The most bytes of extension headers before one entry.
const MAX_EXTENSIONS: u64 = 1 << 20;

pub struct Entry {
    pub kind: EntryType,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    pub attributes: Attributes,
    /// Major and minor.
    pub device: (u32, u32),
    /// Where the stored bytes go in the file.
    pub map: Map,
}

/// The records of PAX headers, in order.
#[derive(Default)]
pub struct Pax(pub Vec<(Vec<u8>, Vec<u8>)>);

impl Pax {
    /// Each record is `<length> <key>=<value>\n`.
    fn extend(&mut self, mut data: &[u8]) -> Option<()> {
        while data.first().is_some_and(|&byte| byte != 0) {
            let space = data.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = data.split_at_checked(decimal(&data[..space]).ok()?)?;
            let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = record.iter().position(|&byte| byte == b'=')?;
            // Empty values are ignored, those of extended attributes too.
            if let value @ [_, ..] = &record[equals + 1..] {
                self.0.push((record[..equals].into(), value.into()));
            }
            data = rest;
        }
        Some(())
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.iter().rev().find(|(name, _)| name == key.as_bytes()).map(|(_, value)| &value[..])
    }

    pub fn number(&self, key: &str) -> Result<Option<u64>> {
        self.get(key).map(decimal).transpose()
    }

    fn xattrs(self) -> BTreeMap<Vec<u8>, Vec<u8>> {
        let xattr = |(key, value): (Vec<u8>, _)| {
            Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value))
        };
        self.0.into_iter().filter_map(xattr).collect()
    }
}

pub struct Archive<R> {
    /// Limited to what is left of the current entry.
    data: Exact<R>,
    padding: u64,
}

impl<R: Read> Archive<R> {
    pub fn new(inner: R) -> Self {
        Self { data: Exact { inner, left: 0 }, padding: 0 }
    }

    /// The stored bytes of the last entry.
    pub fn data(&mut self) -> impl Read {
        &mut self.data
    }

    #[expect(clippy::should_implement_trait, reason = "data is read between the entries")]
    pub fn next(&mut self) -> Result<Option<Entry>> {
        let mut pax = Pax::default();
        let (mut long_path, mut long_link) = (None, None);
        let mut extensions = 0;
        while let Some(header) = self.header()? {
            let kind = header.entry_type();
            if !matches!(kind.as_byte(), b'x' | b'g' | b'L' | b'K') {
                let path = pax.get("GNU.sparse.name").or(pax.get("path")).map(Vec::from);
                let path = path.or(long_path).unwrap_or_else(|| header.path_bytes().into());
                let link = pax.get("linkpath").map(Vec::from).or(long_link);
                let link = link.or_else(|| header.link_name_bytes().map(Vec::from));
                let entry = self.entry(&header, pax, path.clone(), link.unwrap_or_default());
                return entry.map(Some).map_err(|error| in_entry(&path, error));
            }
            let size = number(&header.as_old().size)?;
            extensions = (RECORD as u64).saturating_add(size).saturating_add(extensions);
            if extensions > MAX_EXTENSIONS {
                return Err(Error::invalid("an entry has more than 1 MiB of extension headers"));
            }
            self.begin(size);
            let mut data = Vec::new();
            self.data.read_to_end(&mut data).map_err(Error::reading)?;
            let text = || data.split(|&byte| byte == 0).next().map(Vec::from);
            match kind {
                EntryType::XHeader => pax.extend(&data).ok_or_else(|| malformed("PAX header"))?,
                EntryType::GNULongName => long_path = text(),
                EntryType::GNULongLink => long_link = text(),
                // Container runtimes ignore global headers too.
                _ => {}
            }
        }
        let pending = !pax.0.is_empty() || long_path.is_some() || long_link.is_some();
        if pending { Err(Error::Truncated) } else { Ok(None) }
    }

    fn begin(&mut self, size: u64) {
        (self.data.left, self.padding) = (size, size.wrapping_neg() % RECORD as u64);
    }

    /// Some writers leave out the last padding and the end marker, so both are optional.
    fn header(&mut self) -> Result<Option<Header>> {
        let mut bytes = Vec::with_capacity(RECORD);
        io::copy(&mut self.data, &mut io::sink())
            .and_then(|_| io::copy(&mut (&mut self.data.inner).take(self.padding), &mut io::sink()))
            .and_then(|_| (&mut self.data.inner).take(RECORD as u64).read_to_end(&mut bytes))
            .map_err(Error::reading)?;
        if bytes.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        if bytes.len() < RECORD {
            return Err(Error::Truncated);
        }
        let header = Header::from_byte_slice(&bytes).clone();
        bytes[148..156].fill(b' ');
        let sum = bytes.iter().map(|&byte| u32::from(byte)).sum();
        if header.cksum().ok() != Some(sum) {
            return Err(Error::invalid("the data is damaged or not a tar archive: bad checksum"));
        }
        Ok(Some(header))
    }

    fn entry(&mut self, header: &Header, pax: Pax, path: Vec<u8>, link: Vec<u8>) -> Result<Entry> {
        let fields = header.as_old();
        let field = |key, field: &[u8]| pax.number(key)?.map_or_else(|| number(field), Ok);
        let kind = match header.entry_type() {
            EntryType::Regular if path.ends_with(b"/") => EntryType::Directory,
            EntryType::Continuous | EntryType::GNUSparse => EntryType::Regular,
            other => other,
        };
        let mut map = Map::default();
        self.begin(0);
        if kind == EntryType::Regular {
            self.begin(field("size", &fields.size)?);
            map = Map::read(header, &pax, &mut self.data)?;
        }
        let mut device = (0, 0);
        if matches!(kind, EntryType::Char | EntryType::Block) {
            let bytes = header.as_bytes();
            device = (number(&bytes[329..337])?, number(&bytes[337..345])?);
        }
        let id = |id| u32::try_from(id).map_err(|_| Error::invalid("the owner is out of range"));
        let attributes = Attributes {
            mode: number(&fields.mode)?,
            uid: id(field("uid", &fields.uid)?)?,
            gid: id(field("gid", &fields.gid)?)?,
            mtime: match pax.get("mtime") {
                Some(text) => time(text).ok_or_else(|| malformed("time"))?,
                None => Time { seconds: number(&fields.mtime)?, nanoseconds: 0 },
            },
            xattrs: pax.xattrs(),
        };
        Ok(Entry { kind, path, link, attributes, device, map })
    }
}

pub fn in_entry(path: &[u8], error: Error) -> Error {
    let name = String::from_utf8_lossy(path).chars().take(512).collect();
    Error::Entry { name, source: error.into() }
}

pub fn malformed(what: &str) -> Error {
    Error::invalid(format!("the archive has a malformed {what}"))
}

pub fn decimal<T: std::str::FromStr>(text: &[u8]) -> Result<T> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| malformed("number"))
}

/// A header's field: octal text, or with the top bit set, big-endian two's complement.
pub fn number<T: TryFrom<i128>>(field: &[u8]) -> Result<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i128::from((first << 1).cast_signed() >> 1);
            Some(rest.iter().fold(top, |value, &byte| value << 8 | i128::from(byte)))
        }
        _ => match field.split(|byte| b" \0".contains(byte)).find(|digits| !digits.is_empty()) {
            Some(text) => str::from_utf8(text).ok().and_then(|it| i128::from_str_radix(it, 8).ok()),
            None => Some(0),
        },
    };
    value.and_then(|value| value.try_into().ok()).ok_or_else(|| malformed("number"))
}

/// Decimal seconds, with an optional sign and fraction.
fn time(text: &[u8]) -> Option<Time> {
    const BILLION: i128 = 1_000_000_000;
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let fraction: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    let sign = if whole.starts_with('-') { -1 } else { 1 };
    let total = i128::from(whole.parse::<i64>().ok()?) * BILLION + sign * i128::from(fraction);
    Some(Time {
        seconds: total.div_euclid(BILLION).try_into().ok()?,
        nanoseconds: total.rem_euclid(BILLION).try_into().ok()?,
    })
}
