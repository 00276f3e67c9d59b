//! A small `sudo`, for images that have none. A build installs a set-user-ID copy of envd as that.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Gid, Uid, getuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::accounts::{Accounts, DEFAULT_USER};

pub fn run(args: impl Iterator<Item = OsString>) -> io::Result<Infallible> {
    let accounts = Accounts::load();
    let caller = getuid().as_raw();
    if caller != 0 && accounts.user(DEFAULT_USER).is_none_or(|user| user.uid != caller) {
        return Err(io::Error::other(format!("only root and {DEFAULT_USER} may use it")));
    }
    let mut args = args.peekable();
    let (mut name, mut shell, mut login) = ("0".to_owned(), false, false);
    while let Some(option) = args.next_if(|arg| arg.as_encoded_bytes().starts_with(b"-")) {
        let option = option.to_string_lossy();
        let (option, value) = option.split_once('=').unwrap_or((&option, ""));
        let letters = match option {
            "--" => break,
            "--preserve-env" | "--set-home" | "--non-interactive" | "--stdin" => "",
            "--user" => "u",
            "--login" => "i",
            "--shell" => "s",
            _ => &option[1..],
        };
        let (flags, user) = letters.split_once('u').map_or((letters, None), |(a, b)| (a, Some(b)));
        if !flags.chars().all(|flag| "EHSiknsv".contains(flag)) {
            return Err(io::Error::other(format!("{option} needs the real sudo: install it")));
        }
        (shell, login) = (shell || flags.contains(['s', 'i']), login || flags.contains('i'));
        if let Some(user) = user {
            name = match [user, value].concat() {
                none if none.is_empty() => args.next().unwrap_or_default().to_string_lossy().into(),
                name => name,
            };
        }
    }
    let user = accounts.user(name.trim_start_matches('#'));
    let user = user.ok_or_else(|| io::Error::other(format!("unknown user {name}")))?;
    let mut variables = Vec::new();
    while let Some(pair) = args.next_if(|arg| arg.as_encoded_bytes().contains(&b'=')) {
        let pair = pair.to_string_lossy();
        variables.extend(pair.split_once('=').map(|(k, v)| (k.to_owned(), v.to_owned())));
    }

    let program = if shell { None } else { Some(args.next().unwrap_or_else(|| "true".into())) };
    let mut command = Command::new(program.unwrap_or_else(|| "/bin/bash".into()));
    if login {
        command.arg("-l").current_dir(&user.home);
    }
    if shell && args.peek().is_some() {
        command.args(["-c", r#""$@""#, "bash"]);
    }
    command.args(args).env("HOME", &user.home).env("USER", &user.name).env("LOGNAME", &user.name);
    command.env("SUDO_USER", accounts.user_name(caller)).envs(variables);
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    set_thread_groups(&user.groups.iter().map(|&id| Gid::from_raw(id)).collect::<Vec<_>>())?;
    set_thread_res_gid(gid, gid, gid)?;
    set_thread_res_uid(uid, uid, uid)?;
    let error = command.exec();
    Err(io::Error::other(format!("{}: {error}", command.get_program().display())))
}
