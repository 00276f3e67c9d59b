//! Results on standard output: tables for people, JSON for programs.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use crate::exit::Stopped;
use crate::pipe::Blocking;

#[derive(clap::Args)]
pub struct Format {
    /// Print JSON, as when the output is not a terminal
    #[arg(long)]
    json: bool,
    /// Print only IDs
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

pub trait Row {
    const HEADINGS: &[&str];

    /// The first is the ID.
    fn cells(&self) -> Vec<String>;
}

impl Format {
    pub async fn one(&self, row: &(impl Row + Serialize)) -> Result<()> {
        self.show(row, std::slice::from_ref(row)).await
    }

    pub async fn many(&self, rows: &[impl Row + Serialize]) -> Result<()> {
        self.show(&rows, rows).await
    }

    pub fn is_table(&self) -> bool {
        !self.quiet && !self.json && io::stdout().is_terminal()
    }

    pub async fn show<R: Row>(&self, json: &impl Serialize, rows: &[R]) -> Result<()> {
        let text = if self.quiet {
            rows.iter().map(|row| row.cells().swap_remove(0) + "\n").collect()
        } else if !self.is_table() {
            serde_json::to_string(json)? + "\n"
        } else {
            table(rows)
        };
        print(text).await
    }
}

pub async fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    write(io::stdout(), bytes.as_ref()).await
}

pub async fn copy(mut from: coppice_client::Chunks, to: impl AsFd) -> Result<()> {
    while let Some(chunk) = from.next().await? {
        write(&to, &chunk).await?;
    }
    Ok(())
}

/// A reader that has gone stops the program quietly, as SIGPIPE would.
pub async fn write(to: impl AsFd, bytes: &[u8]) -> Result<()> {
    let (to, bytes) = (to.as_fd().try_clone_to_owned(), bytes.to_vec());
    let written = tokio::task::spawn_blocking(move || Blocking(File::from(to?)).write_all(&bytes));
    written.await?.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Stopped(libc::SIGPIPE).into(),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    })
}

fn table<R: Row>(rows: &[R]) -> String {
    let mut lines = vec![R::HEADINGS.iter().map(ToString::to_string).collect::<Vec<_>>()];
    lines.extend(rows.iter().map(Row::cells));
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..R::HEADINGS.len()).filter_map(width).collect();
    let render = |line: &Vec<String>| {
        // `format!` panics at a width that metadata can reach.
        let pad = |(cell, width): (&String, &usize)| {
            cell.clone() + &" ".repeat(width - cell.chars().count() + 2)
        };
        let cells = line.iter().zip(&widths).map(pad);
        sanitise(cells.collect::<String>().trim_end()) + "\n"
    };
    lines.iter().map(render).collect()
}

/// Metadata and guests' output are free text, and must not steer the terminal.
pub fn sanitise(text: &str) -> String {
    text.replace('\t', " ").replace(char::is_control, "?")
}

/// Such as `in 5m` or `3h ago`.
pub fn relative(time: Timestamp) -> String {
    let seconds = time.as_second() - Timestamp::now().as_second();
    let span = match seconds.abs() {
        span @ ..120 => format!("{span}s"),
        span @ ..7200 => format!("{}m", span / 60),
        span @ ..172_800 => format!("{}h", span / 3600),
        span => format!("{}d", span / 86_400),
    };
    if seconds > 0 { format!("in {span}") } else { format!("{span} ago") }
}

#[cfg(test)]
mod tests {
    use coppice_protocol::api::SnapshotInfo;

    use super::*;

    #[test]
    fn columns_line_up_and_hold_no_control_characters() {
        let row = |id: &str, name: &str| SnapshotInfo {
            snapshot_id: id.into(),
            names: vec![name.into()],
            in_repository: true,
        };
        let text = table(&[row("abcdé", "\x1b[2J"), row("x", "")]);
        assert_eq!(text, "ID     NAME  UPLOADED\nabcdé  ?[2J  yes\nx            yes\n");
        assert!(table(&[row("x", &"n".repeat(70_000))]).ends_with("n  yes\n"));
    }
}
