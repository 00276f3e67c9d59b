//! Files. All work is done as root: the user decides only where home is and who owns what is made.

pub mod archive;
pub mod download;
mod entry;
mod multipart;
pub mod pack;
pub mod service;
mod unpack;
pub mod upload;
pub mod volume;
pub mod watch;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use coppice_protocol::envd::connect::{Code, Error};
use tokio::sync::oneshot;

use crate::accounts::User;

/// The size of reads and writes.
const BLOCK: usize = 128 << 10;

/// Runs `work` on another thread, so that a slow disk holds up nothing else.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = oneshot::channel();
    // Boxed, so that the program holds one copy of the runtime's code for tasks.
    let work: Box<dyn FnOnce() + Send> = Box::new(move || drop(sender.send(work())));
    tokio::task::spawn_blocking(work);
    receiver.await.map_err(|_| Error::new(Code::Internal, "the file operation was abandoned"))
}

/// Makes `path` and its parents where they are missing, and gives those to `user`.
pub fn make_directories(path: &Path, user: &User) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| !path.is_dir()).collect();
    for directory in missing.into_iter().rev() {
        match fs::create_dir(directory) {
            Ok(()) => std::os::unix::fs::chown(directory, Some(user.uid), Some(user.gid))?,
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            // A concurrent request has made the directory, and sets its owner.
            Err(_) if directory.is_dir() => {}
            Err(_) => return Err(ErrorKind::NotADirectory.into()),
        }
    }
    Ok(())
}

/// Words a failure to `verb` a path for the client.
fn failed(verb: &str, path: &Path, error: impl Into<io::Error>) -> Error {
    let error = error.into();
    let code = match error.kind() {
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::AlreadyExists => Code::AlreadyExists,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
        ErrorKind::NotADirectory
        | ErrorKind::IsADirectory
        | ErrorKind::DirectoryNotEmpty
        | ErrorKind::InvalidFilename
        | ErrorKind::InvalidInput
        | ErrorKind::InvalidData
        | ErrorKind::UnexpectedEof => Code::InvalidArgument,
        _ if error.raw_os_error() == Some(libc::ELOOP) => Code::FailedPrecondition,
        _ => Code::Internal,
    };
    Error::new(code, format!("cannot {verb} '{}': {error}", path.display()))
}

/// Like [`failed`], for a path that is looked up: one that leads through a file does not exist.
fn lookup_failed(verb: &str, path: &Path, error: io::Error) -> Error {
    let is_missing = error.kind() == ErrorKind::NotADirectory;
    let error = failed(verb, path, error);
    Error { code: if is_missing { Code::NotFound } else { error.code }, ..error }
}

/// Opens a regular file. Anything else could block for ever, or never end.
fn open_regular(
    path: &Path,
    options: &mut fs::OpenOptions,
) -> io::Result<(fs::File, fs::Metadata)> {
    use std::os::unix::fs::OpenOptionsExt;
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()? {
        metadata if metadata.is_file() => Ok((file, metadata)),
        metadata if metadata.is_dir() => Err(ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file")),
    }
}

fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}
