//! The one-file tar archive in which upstream ships a layer through a registry.

use std::{io, ops::Range};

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

    fn repair(&self, ranges: Vec<Range<u64>>) -> io::Result<bool> {
        let moved = |range: Range<u64>| self.start + range.start..self.start + range.end;
        self.archive.repair(ranges.into_iter().map(moved).collect())
    }
}

/// Narrows an archive to its payload, and returns anything else as it is.
pub(crate) fn unwrap(archive: Box<dyn Source>) -> io::Result<Box<dyn Source>> {
    let Some((start, size)) = payload(&*archive)? else { return Ok(archive) };
    ensure(size <= archive.size().saturating_sub(start), "its tar wrapper is cut short")?;
    Ok(Box::new(Payload { archive, start, size }))
}

/// Where an archive's payload starts, and its size.
pub(crate) fn payload(archive: &dyn Source) -> io::Result<Option<(u64, u64)>> {
    let first: Record = read_value(archive, 0)?;
    if !is_header(&first) {
        return Ok(None);
    }
    let (start, size) = if first[156] == b'x' {
        let second: Record = read_value(archive, 2 * RECORD)?;
        ensure(is_header(&second), "its tar wrapper is unfinished")?;
        let pax: Record = read_value(archive, RECORD)?;
        (3 * RECORD, pax_size(&pax).or_else(|| octal(&second[124..136])))
    } else {
        (RECORD, octal(&first[124..136]))
    };
    Ok(Some((start, size.ok_or_else(|| damage("its tar wrapper gives no size"))?)))
}

/// What goes before a payload of `size` bytes, which is always three records, and what goes after.
pub fn wrapper(size: u64) -> (Vec<u8>, Vec<u8>) {
    // A pax record starts with its own length, which has two digits for any size.
    let field = format!(" size={size:02}\n");
    let mut pax = format!("{}{field}", field.len() + 2).into_bytes();
    let first = header("overlaybd.pax", b'x', pax.len() as u64);
    pax.resize(size_of::<Record>(), 0);
    let second = header("overlaybd.commit", b'0', if size < 1 << 33 { size } else { 0 });
    let after = vec![0; crate::to_usize(size.wrapping_neg() % RECORD + 2 * RECORD)];
    ([&first[..], &pax, &second].concat(), after)
}

fn header(name: &str, kind: u8, size: u64) -> Record {
    let mut record = [0; size_of::<Record>()];
    let numbers = format!("0000644\0{0:07}\0{0:07}\0{size:011o}\0{0:011}\0        ", 0);
    for (at, text) in [(0, name.as_bytes()), (100, numbers.as_bytes()), (156, &[kind])] {
        record[at..][..text.len()].copy_from_slice(text);
    }
    record[257..265].copy_from_slice(b"ustar\x0000");
    let sum: u64 = record.iter().map(|&byte| u64::from(byte)).sum();
    record[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    record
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
