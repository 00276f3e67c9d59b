//! Makes the OpenSSL of captured programs draw other numbers in each clone.
//!
//! OpenSSL 1.1.1 and 3 keep their generators in the program's memory. They go back to the kernel
//! for a seed only in a new process, after many draws, or when the last seed is an hour old, and
//! they know nothing of VMGenID. So envd finds the generators before a capture, and in each clone
//! sets the date of their last seed to 1970. Their next draw then takes a new one.
//!
//! A generator is known by three adjacent fields, which are the same in both versions, however the
//! library is linked: `reseed_interval`, `reseed_time` and `reseed_time_interval`.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::accounts::read_text;

/// The draws and the seconds between two seeds: of the primary generator, and of each thread's.
const INTERVALS: [(u32, u64); 2] = [(1 << 8, 60 * 60), (1 << 16, 7 * 60)];
/// From 2017 to 2106. Anything else in the place of the date is not changed.
const DATES: Range<u64> = 1_500_000_000..1 << 32;
/// How much of a process's memory is searched. Its heap comes before its large allocations.
const MAX_BYTES: u64 = 256 << 20;
const MAX_TIME: Duration = Duration::from_secs(10);
const CHUNK: usize = 256 << 10;

/// Each process's memory, with the addresses of the dates in it.
#[derive(Clone, Default)]
pub struct Generators(Arc<Vec<(File, Vec<u64>)>>);

impl Generators {
    /// Searches every process but envd. It blocks.
    pub fn find() -> Self {
        let deadline = Instant::now() + MAX_TIME;
        let entries = fs::read_dir("proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        // The kernel's threads have no memory to open, and a process may end at any time.
        let found = pids.filter(|&pid: &u32| pid != 1).flat_map(|pid| search(pid, deadline));
        Self(Arc::new(found.filter(|(_, dates)| !dates.is_empty()).collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes the seeds of those that are still there too old to use. It blocks.
    pub fn expire(&self) {
        for (memory, dates) in &*self.0 {
            for &address in dates {
                if date_at(memory, address).is_some_and(|date| DATES.contains(&date)) {
                    let _ = memory.write_all_at(&[0; 8], address);
                }
            }
        }
    }
}

fn search(pid: u32, deadline: Instant) -> io::Result<(File, Vec<u64>)> {
    let pagemap = File::open(format!("proc/{pid}/pagemap"))?;
    let memory = File::options().read(true).write(true).open(format!("proc/{pid}/mem"))?;
    let (mut dates, mut buffer, mut searched) = (Vec::new(), vec![0; CHUNK], 0);
    for mapping in read_text(format!("proc/{pid}/maps")).lines().filter_map(allocated) {
        for run in resident(&pagemap, mapping).unwrap_or_default() {
            if searched >= MAX_BYTES || Instant::now() > deadline {
                return Ok((memory, dates));
            }
            searched += run.end - run.start;
            let bytes = &mut buffer[..usize::try_from(run.end - run.start).unwrap_or(CHUNK)];
            if memory.read_exact_at(bytes, run.start).is_err() {
                continue;
            }
            for (_, seconds) in INTERVALS {
                let needle = seconds.to_ne_bytes();
                let hits = memchr::memmem::find_iter(bytes, &needle).filter(|at| at % 8 == 0);
                // A run that is full of such numbers is a table, and not worth a look at each.
                let places = hits.take(256).map(|at| run.start + at as u64 - 8);
                dates.extend(places.filter(|&address| date_at(&memory, address).is_some()));
            }
        }
    }
    Ok((memory, dates))
}

/// The addresses of a line of `/proc/PID/maps`, if `malloc` may have made that mapping.
fn allocated(line: &str) -> Option<Range<u64>> {
    let [range, "rw-p", _, _, "0", ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let (start, end) = range.split_once('-')?;
    let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).ok());
    Some(start?..end?.min(start?.saturating_add(MAX_BYTES)))
}

/// The parts of `mapping` that are in memory, each of at most [`CHUNK`] bytes. Reading the rest
/// would make page tables for it, or bring it back from swap.
fn resident(pagemap: &File, mapping: Range<u64>) -> io::Result<Vec<Range<u64>>> {
    const PRESENT: u64 = 1 << 63;
    let page = rustix::param::page_size();
    let mut entries = vec![[0; 8]; mapping.clone().step_by(page).count()];
    pagemap.read_exact_at(entries.as_flattened_mut(), mapping.start / page as u64 * 8)?;
    let mut runs = Vec::<Range<u64>>::new();
    let pages = mapping.step_by(page).zip(entries);
    for (start, _) in pages.filter(|&(_, entry)| u64::from_ne_bytes(entry) & PRESENT != 0) {
        match runs.last_mut() {
            Some(run) if run.end == start && start - run.start < CHUNK as u64 => {
                run.end += page as u64;
            }
            _ => runs.push(start..start + page as u64),
        }
    }
    Ok(runs)
}

/// The number at `address`, if it lies between the two intervals of a generator.
fn date_at(memory: &File, address: u64) -> Option<u64> {
    let mut fields = [0; 20];
    memory.read_exact_at(&mut fields, address.checked_sub(4)?).ok()?;
    let (draws, rest) = fields.split_first_chunk()?;
    let (date, seconds) = (*rest.first_chunk()?, *rest.last_chunk()?);
    let intervals = (u32::from_ne_bytes(*draws), u64::from_ne_bytes(seconds));
    INTERVALS.contains(&intervals).then_some(u64::from_ne_bytes(date))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_date_between_the_intervals_of_a_generator_is_changed() {
        let file = tempfile::tempfile().unwrap();
        let now = 1_800_000_000;
        let cases = [(256, now, 3600), (65536, now, 420), (256, now, 420), (256, 7, 3600)];
        let addresses = vec![8, 32, 56, 80];
        for (&address, (draws, date, seconds)) in addresses.iter().zip(cases) {
            let fields =
                [&u32::to_ne_bytes(draws)[..], &[date, seconds].map(u64::to_ne_bytes).concat()];
            file.write_all_at(&fields.concat(), address - 4).unwrap();
        }
        Generators(Arc::new(vec![(file.try_clone().unwrap(), addresses.clone())])).expire();
        let date = |&address: &u64| {
            let mut bytes = [0; 8];
            file.read_exact_at(&mut bytes, address).unwrap();
            u64::from_ne_bytes(bytes)
        };
        assert_eq!(addresses.iter().map(date).collect::<Vec<_>>(), [0, 0, now, 7]);
    }

    #[test]
    fn only_private_memory_that_is_no_files_is_searched() {
        assert_eq!(allocated("1000-3000 rw-p 00000000 00:00 0    [heap]"), Some(0x1000..0x3000));
        assert_eq!(allocated("0-ffffffffff rw-p 00000000 00:00 0"), Some(0..MAX_BYTES));
        assert_eq!(allocated("1000-3000 rw-p 00000000 fe:00 12   /data"), None);
        assert_eq!(allocated("1000-3000 rw-s 00000000 00:01 0    /SYSV0"), None);
    }
}
