//! A stand-in for Firecracker and its guest, with which the benchmark measures the node's own cost.
//!
//! It opens the disk, the memory and the tap device that a real VMM would, and runs no guest. The
//! benchmark builds it with `rustc` alone, as one small static program like Firecracker, so it
//! uses nothing but the standard library.

mod envd;
mod http;
mod tcp;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixListener;

use crate::http::Request;

fn main() -> io::Result<()> {
    if std::env::args().any(|arg| arg == "--version") {
        return writeln!(io::stdout(), "Firecracker v1.17.0-stand-in");
    }
    let mut files = Vec::new();
    for stream in UnixListener::bind("api.sock")?.incoming() {
        let (mut stream, mut received, mut piece) = (stream?, Vec::new(), [0; 4096]);
        while let len @ 1.. = stream.read(&mut piece)? {
            received.extend(&piece[..len]);
            if let Some(request) = Request::take(&mut received) {
                obey(&request, &mut files)?;
                stream.write_all(http::NO_CONTENT)?;
            }
        }
    }
    Ok(())
}

/// `files` stay open for as long as the process lives.
fn obey(request: &Request, files: &mut Vec<File>) -> io::Result<()> {
    match &*request.path {
        "/actions" => {}
        "/snapshot/load" => {
            fs::read("state")?;
            files.push_mut(File::open("memory")?).read_exact(&mut [0; 4096])?;
        }
        "/snapshot/create" => {
            let pages = if request.body.contains("spill") { "spill" } else { "dirty" };
            fs::write("state", "stand-in")?;
            return fs::write(pages, std::process::id().to_ne_bytes().repeat(1024));
        }
        _ => return Ok(()),
    }
    files.push(File::options().read(true).write(true).open("disk")?);
    let tap = tcp::open_tap()?;
    std::thread::Builder::new().spawn(move || tcp::serve(tap, envd::answer)).map(drop)
}
