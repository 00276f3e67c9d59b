//! Sparse tar entries, in GNU's own format and in its three PAX formats.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::archive::{Pax, RECORD, decimal, malformed, number};
use crate::blob::Exact;
use crate::error::{Error, Result};

/// The most offsets and lengths in one map.
const MAX_NUMBERS: usize = 2 << 20;

/// Which parts of a file are stored. A plain entry has one part.
#[derive(Default)]
pub struct Map {
    pub size: u64,
    parts: VecDeque<Range<u64>>,
}

impl Map {
    /// Leaves `data` at the first stored byte.
    pub fn read(header: &Header, pax: &Pax, data: &mut Exact<impl Read>) -> Result<Self> {
        let pax_size = pax.number("GNU.sparse.realsize")?.or(pax.number("GNU.sparse.size")?);
        let (size, numbers) = if header.entry_type() == EntryType::GNUSparse {
            from_headers(header, &mut data.inner)?
        } else if let Some(size) = pax_size {
            let in_data = pax.number("GNU.sparse.major")? == Some(1);
            (size, if in_data { from_data(data)? } else { from_records(pax)? })
        } else {
            (data.left, vec![0, data.left])
        };

        let mut map = Self { size, parts: VecDeque::new() };
        let mut previous = 0;
        for pair in numbers.chunks(2) {
            let end = pair.get(1).and_then(|&length| pair[0].checked_add(length));
            previous = end.filter(|&end| pair[0] >= previous && end <= size).ok_or_else(bad_map)?;
            map.parts.push_back(pair[0]..previous);
        }
        if map.stored() == data.left { Ok(map) } else { Err(bad_map()) }
    }

    pub fn stored(&self) -> u64 {
        self.parts.iter().map(|part| part.end - part.start).sum()
    }

    /// The whole file, given its stored bytes.
    pub fn expand(self, stored: impl Read) -> impl Read {
        Expanded { map: self, stored, position: 0 }
    }
}

fn bad_map() -> Error {
    malformed("sparse map")
}

/// GNU format: in the header, and in records that follow it.
fn from_headers(header: &Header, stream: &mut impl Read) -> Result<(u64, Vec<u64>)> {
    let header = header.as_gnu().ok_or_else(bad_map)?;
    let mut numbers = Vec::new();
    let mut add = |parts: &[GnuSparseHeader]| {
        for part in parts.iter().take_while(|part| part.offset[0] != 0) {
            numbers.extend([number::<u64>(&part.offset)?, number(&part.numbytes)?]);
        }
        if numbers.len() > MAX_NUMBERS { Err(bad_map()) } else { Ok(()) }
    };
    add(&header.sparse)?;
    let mut more = header.is_extended();
    while more {
        let mut record = GnuExtSparseHeader::new();
        stream.read_exact(record.as_mut_bytes()).map_err(Error::reading)?;
        add(record.sparse())?;
        more = record.is_extended();
    }
    Ok((number(&header.realsize)?, numbers))
}

/// PAX 0.0 has a record for each number, and 0.1 one list.
fn from_records(pax: &Pax) -> Result<Vec<u64>> {
    let keys: [&[u8]; 3] = [b"GNU.sparse.offset", b"GNU.sparse.numbytes", b"GNU.sparse.map"];
    let records = pax.0.iter().filter(|(key, _)| keys.contains(&&key[..]));
    records.flat_map(|(_, value)| value.split(|&byte| byte == b',')).map(decimal).collect()
}

/// PAX 1.0: a count and then the numbers, one a line, in whole records before the data.
fn from_data(data: &mut impl Read) -> Result<Vec<u64>> {
    let (mut numbers, mut line) = (Vec::new(), Vec::new());
    while numbers.len() <= MAX_NUMBERS && line.len() < RECORD {
        let mut record = [0; RECORD];
        data.read_exact(&mut record).map_err(Error::reading)?;
        for byte in record {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(decimal::<u64>(&line)?);
            line.clear();
            if (numbers.len() as u64 - 1) / 2 == numbers[0] {
                return Ok(numbers.split_off(1));
            }
        }
    }
    Err(bad_map())
}

struct Expanded<R> {
    map: Map,
    stored: R,
    position: u64,
}

impl<R: Read> Read for Expanded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Map { size, parts } = &mut self.map;
        while parts.pop_front_if(|part| part.end <= self.position).is_some() {}
        let next = parts.front().cloned().unwrap_or(*size..*size);
        let length = match next.start.checked_sub(self.position) {
            Some(hole @ 1..) => io::repeat(0).take(hole).read(buffer)?,
            _ => self.stored.by_ref().take(next.end - self.position).read(buffer)?,
        };
        self.position += length as u64;
        Ok(length)
    }
}
