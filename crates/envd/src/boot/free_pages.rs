//! Puts the pages that the kernel will give out next in ascending order.
//!
//! Firecracker's disks take one contiguous segment in a request. Each CPU keeps the pages that it
//! freed last on a list of its own, and the boot leaves thousands there in descending order. An
//! image's first megabytes would be read into those with one request for each page.

use std::fs::File;
use std::io;

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// More than a list may hold, once [`super::reserve::tune`] has lowered its limit.
const BYTES: u64 = 2 << 20;

pub fn sort() -> io::Result<()> {
    let all = sched_getaffinity(None)?;
    let sorted = (0..CpuSet::MAX_CPU).filter(|&cpu| all.is_set(cpu)).try_for_each(sort_on);
    sched_setaffinity(None, &all)?;
    sorted
}

fn sort_on(cpu: usize) -> io::Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)?;
    // A list shrinks to its limit only as more pages are freed.
    drop(allocate()?);
    let (from_list, ascending) = (allocate()?, allocate()?);
    drop(from_list);
    // The last page that is freed is the first that is given out.
    let page = rustix::param::page_size() as u64;
    (0..BYTES / page).rev().try_for_each(|pages| ascending.set_len(pages * page))
}

fn allocate() -> io::Result<File> {
    let file = memfd_create("pages", MemfdFlags::CLOEXEC)?;
    fallocate(&file, FallocateFlags::empty(), 0, BYTES)?;
    Ok(file.into())
}
