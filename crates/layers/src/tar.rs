//! The one-file tar archive in which upstream ships a layer through a registry.

use std::io;

use crate::{
    Source,
    error::{damage, ensure},
    source::{check_bounds, read_value},
};

const RECORD: u64 = 512;
type Record = [u8; 512];

struct Payload {
    archive: Box<dyn Source>,
    start: u64,
    size: u64,
}

impl Source for Payload {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_bounds(self, buf.len(), offset)?;
        self.archive.read_at(buf, self.start + offset)
    }
}

/// Narrows an archive to its payload, and returns anything else as it is.
pub(crate) fn unwrap(archive: Box<dyn Source>) -> io::Result<Box<dyn Source>> {
    let first: Record = read_value(&*archive, 0)?;
    if !is_header(&first) {
        return Ok(archive);
    }
    let (start, size) = if first[156] == b'x' {
        let second: Record = read_value(&*archive, 2 * RECORD)?;
        ensure(is_header(&second), "its tar wrapper is unfinished")?;
        let pax: Record = read_value(&*archive, RECORD)?;
        (3 * RECORD, pax_size(&pax).or_else(|| octal(&second[124..136])))
    } else {
        (RECORD, octal(&first[124..136]))
    };
    let size = size.ok_or_else(|| damage("its tar wrapper gives no size"))?;
    ensure(size <= archive.size().saturating_sub(start), "its tar wrapper is cut short")?;
    Ok(Box::new(Payload { archive, start, size }))
}

fn is_header(record: &Record) -> bool {
    // The checksum counts its own field as eight spaces.
    let summed = record[..148].iter().chain(&[b' '; 8]).chain(&record[156..]);
    &record[257..262] == b"ustar"
        && &record[263..265] == b"00"
        && octal(&record[148..156]) == Some(summed.map(|&byte| u64::from(byte)).sum())
}

fn octal(field: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(field).ok()?.trim_matches([' ', '\0']), 8).ok()
}

fn pax_size(records: &Record) -> Option<u64> {
    records.split(|&byte| byte == b'\n').find_map(|line| {
        str::from_utf8(line).ok()?.split_once(' ')?.1.strip_prefix("size=")?.parse().ok()
    })
}
