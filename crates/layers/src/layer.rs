use std::{fmt, io};

use zerocopy::IntoBytes;

use crate::{
    Error, LayerId, REPAIRS, Result, Source,
    checksums::Table,
    error::ensure,
    lsmt::{self, Entry, MAX_STORED_ENTRIES, RECORD, Record, Segment},
    source::{read_value, read_values},
    tar, to_usize, zfile,
};

/// An open, sealed layer. Read it through a [`Stack`](crate::Stack).
pub struct Layer {
    name: String,
    id: Option<LayerId>,
    is_wrapped: bool,
    virtual_size: u64,
    source: Box<dyn Source>,
    index: Vec<Segment>,
    checksums: Option<Table>,
}

impl Layer {
    /// Opens an LSMT layer, which may be inside a ZFile, a tar wrapper or both.
    /// Errors call it `name`.
    pub fn open(name: &str, blob: impl Source + 'static) -> Result<Self> {
        Self::parse(name, Box::new(blob)).map_err(|error| Error::reading(name, error))
    }

    fn parse(name: &str, blob: Box<dyn Source>) -> io::Result<Self> {
        let is_wrapped = read_value::<[u8; 4]>(&*blob, 0)? != *b"LSMT";
        let source = zfile::unwrap(tar::unwrap(blob)?)?;
        ensure(source.size() >= 2 * RECORD, "it is cut short")?;
        let header: Record = read_value(&*source, 0)?;
        ensure(header.is_header(), "it has no LSMT header")?;
        let trailer_at = source.size() - RECORD;
        let trailer: Record = read_value(&*source, trailer_at)?;
        ensure(trailer.is_trailer(), "it has no LSMT trailer")?;

        let (data_end, count) = (trailer.index_offset.get(), trailer.index_entries.get());
        ensure(
            count <= MAX_STORED_ENTRIES
                && (RECORD..=trailer_at).contains(&data_end)
                && count * size_of::<Entry>() as u64 <= trailer_at - data_end,
            "its trailer gives an impossible index",
        )?;
        let entries: Vec<Entry> = read_values(&*source, count, data_end)?;
        Ok(Self {
            name: name.to_owned(),
            id: trailer.id(),
            is_wrapped,
            virtual_size: trailer.virtual_size.get(),
            checksums: Table::open(&*source, &header, entries.as_bytes(), &trailer)?,
            index: lsmt::decode_index(&entries, data_end)?,
            source,
        })
    }

    /// The UUID that the layer carries, if it is well formed.
    pub fn id(&self) -> Option<LayerId> {
        self.id
    }

    /// Whether its file has a ZFile or a tar around the LSMT layer, as those from a registry do.
    pub(crate) fn is_wrapped(&self) -> bool {
        self.is_wrapped
    }

    /// The LSMT layer itself. Reading it skips the layer's own checksums.
    pub fn lsmt(&self) -> &dyn Source {
        &*self.source
    }

    pub fn virtual_size(&self) -> u64 {
        self.virtual_size
    }

    /// The bytes that this layer maps to stored data: zeroed ranges do not count.
    pub fn data_bytes(&self) -> u64 {
        self.index.iter().filter(|entry| entry.position().is_some()).map(|entry| entry.len).sum()
    }

    /// Reads all the data, and so checks every checksum that the layer has.
    pub fn verify(&self) -> Result<()> {
        let mut buf = Vec::new();
        for entry in &self.index {
            if let Some(position) = entry.position() {
                buf.resize(to_usize(entry.len), 0);
                self.read_stored(&mut buf, position)?;
            }
        }
        Ok(())
    }

    pub(crate) fn index(&self) -> &[Segment] {
        &self.index
    }

    /// Reads from a position that the index gave.
    pub(crate) fn read_stored(&self, buf: &mut [u8], position: u64) -> Result<()> {
        self.read_repairing(buf, position).map_err(|error| Error::reading(&self.name, error))
    }

    fn read_repairing(&self, buf: &mut [u8], position: u64) -> io::Result<()> {
        let mut repairs = 0;
        loop {
            let read = match &self.checksums {
                Some(table) => table.read_at(&*self.source, buf, position),
                None => self.source.read_at(buf, position),
            };
            if repairs == REPAIRS || !read.as_ref().is_err_and(crate::is_damage) {
                return read;
            }
            let data = position..position + buf.len() as u64;
            let sums = self.checksums.as_ref().map(|table| table.range_for(&data));
            if !self.source.repair([data].into_iter().chain(sums).collect())? {
                return read;
            }
            repairs += 1;
        }
    }
}

/// Whether any range of a blob can be checked by itself, going by the blob's first 2 KiB.
pub fn has_block_checksums(head: Vec<u8>) -> bool {
    let Ok(payload) = tar::payload(&head) else { return false };
    zfile::has_block_crcs(&head, payload.map_or(0, |(start, _)| start))
}

impl fmt::Debug for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Layer({})", self.name)
    }
}
