//! Tells the programs that only keep a container alive from those that would miss the time for
//! which their VM is hibernated.

use std::time::Duration;

use crate::accounts::read_text;
use crate::init_tool;
use crate::process::Command;

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ash", "zsh"];
/// A sleep of a year stands for one without end.
const FOR_EVER: Duration = Duration::from_secs(365 * 86400);

/// Whether a sleeping process in the session of `main` waits for nothing but input or its children.
pub fn is_one(pid: u32, main: &Command) -> bool {
    let line = read_text(format!("proc/{pid}/cmdline"));
    let has_child = !read_text(format!("proc/{pid}/task/{pid}/children")).is_empty();
    let config = main.config.borrow();
    let command: Vec<_> = [&config.cmd].into_iter().chain(&config.args).collect();
    only_waits(&line.split_terminator('\0').collect::<Vec<_>>(), has_child, sleep_time(&command))
}

/// `known_sleep` is how long the main process sleeps, if that is all it does. envd then ends it in
/// time, whatever the guest's own clock has missed.
fn only_waits(words: &[&str], has_child: bool, known_sleep: Option<Duration>) -> bool {
    let Some((program, args)) = words.split_first() else { return false };
    let all_in = |allowed: &[&str]| args.iter().all(|arg| allowed.contains(arg));
    match name_of(program) {
        "sleep" => known_sleep.is_some() || sleep_time(words).is_some_and(|time| time >= FOR_EVER),
        "tail" => args.contains(&"/dev/null") && all_in(&["-f", "-F", "--follow", "/dev/null"]),
        "cat" | "pause" => args.is_empty(),
        "tini" | "dumb-init" => has_child,
        name if SHELLS.contains(&name) => has_child || all_in(&["-i", "-l", "--login"]),
        _ => args.first() == Some(&init_tool::WORD),
    }
}

fn name_of(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

/// How long a command takes, if it is only `sleep`, perhaps under a shell or an init.
pub fn sleep_time(command: &[impl AsRef<str>]) -> Option<Duration> {
    match command.iter().map(AsRef::as_ref).collect::<Vec<_>>()[..] {
        [_, init_tool::WORD, ref inner @ ..] => sleep_time(inner),
        [shell, "-c", script] if SHELLS.contains(&name_of(shell)) && !script.contains('\n') => {
            sleep_time(&script.split_whitespace().collect::<Vec<_>>())
        }
        [program, ref times @ ..] if name_of(program) == "sleep" && !times.is_empty() => {
            let total: f64 = times.iter().map(|time| seconds(time)).sum::<Option<_>>()?;
            Some(Duration::try_from_secs_f64(total).unwrap_or(Duration::MAX))
        }
        _ => None,
    }
}

fn seconds(text: &str) -> Option<f64> {
    let units = [("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0), ("", 1.0)];
    let in_unit = |(unit, factor)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * factor);
    units.into_iter().find_map(in_unit).filter(|seconds| *seconds >= 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_sleep_has_a_known_time() {
        assert_eq!(
            sleep_time(&["/bin/sleep", "2h", "1.5"]),
            Some(Duration::from_millis(7_201_500))
        );
        assert_eq!(sleep_time(&["sh", "-c", "sleep infinity"]), Some(Duration::MAX));
        for script in ["sleep 5; work", "sleep 5 && work", "sleep\n5", "sleep", "sleep nan"] {
            assert_eq!(sleep_time(&["sh", "-c", script]), None, "{script}");
        }
    }

    #[test]
    fn what_would_miss_the_time_is_no_keep_alive() {
        let waits =
            |line: &str, child| only_waits(&line.split(' ').collect::<Vec<_>>(), child, None);
        assert!(waits("tail -f /dev/null", false) && waits("sleep inf", false));
        assert!(waits("/bin/bash -l", false) && waits("sh -c anything", true));
        assert!(!waits("sleep 60", false) && !waits("tail -f /var/log/a", false));
        assert!(!waits("bash script", false) && !waits("python3", false));
    }
}
