//! The user's terminal.

use std::io::{self, IsTerminal, stdin, stdout};

use coppice_protocol::envd::process::Size;
use rustix::termios::{self, OptionalActions, Termios};

/// A change to the settings of standard input, undone when this is dropped.
pub struct Mode(Option<Termios>);

impl Mode {
    /// Does nothing if standard input is not a terminal.
    pub fn set(change: impl FnOnce(&mut Termios)) -> io::Result<Self> {
        if !stdin().is_terminal() {
            return Ok(Self(None));
        }
        let before = termios::tcgetattr(stdin())?;
        let mut settings = before.clone();
        change(&mut settings);
        termios::tcsetattr(stdin(), OptionalActions::Now, &settings)?;
        Ok(Self(Some(before)))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        if let Some(before) = &self.0 {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, before);
        }
    }
}

pub fn size() -> Size {
    match termios::tcgetwinsize(stdin()).or_else(|_| termios::tcgetwinsize(stdout())) {
        Ok(size) if size.ws_col > 0 => Size { cols: size.ws_col, rows: size.ws_row },
        _ => Size { cols: 80, rows: 24 },
    }
}
