"""Processes and terminals."""

import pytest
from e2b import AuthenticationException, CommandExitException, PtySize, TimeoutException

from lab.guest import detach, sh
from lab.util import PATIENCE, until


def pids(sandbox):
    return [process.pid for process in sandbox.commands.list()]


def test_output_and_exit_code(sandbox):
    with pytest.raises(CommandExitException) as failed:
        sh(sandbox, "echo żółw; echo err >&2; exit 7")
    result = failed.value
    assert (result.exit_code, result.stdout, result.stderr) == (7, "żółw\n", "err\n")


def test_large_output_arrives_whole(sandbox):
    assert sh(sandbox, "seq 200000").split() == [str(n) for n in range(1, 200001)]


def test_users_folders_and_variables(sandbox):
    show = "echo $(id -un) $HOME $PWD $FROM_CREATE $E2B_SANDBOX_ID"
    assert sh(sandbox, show) == f"user /home/user /home/user yes {sandbox.sandbox_id}"
    chosen = sh(sandbox, show, user="root", cwd="/tmp", envs={"FROM_CREATE": "mine"})
    assert chosen == f"root /root /tmp mine {sandbox.sandbox_id}"
    with pytest.raises(AuthenticationException, match="nobody-here"):
        sh(sandbox, "true", user="nobody-here")


def test_base_has_its_tools(sandbox):
    assert len(sh(sandbox, "type -p bash python python3 git curl ps ip").split()) == 7
    assert sh(sandbox, "sudo id -u") == "0"


def test_stdin(sandbox):
    cat = sandbox.commands.run("cat", background=True, stdin=True, timeout=PATIENCE)
    cat.send_stdin("one ")
    sandbox.commands.stream_input(cat.pid, ["two ", b"three"])
    cat.close_stdin()
    assert cat.wait().stdout == "one two three"


def test_list_and_kill(sandbox):
    pid = detach(sandbox, "exec sleep 600")
    assert pid in pids(sandbox)
    assert sandbox.commands.kill(pid)
    until("the process to end", lambda: pid not in pids(sandbox))
    assert not sandbox.files.exists(f"/proc/{pid}")
    assert not sandbox.commands.kill(999_999)


def test_a_time_limit_ends_the_process(sandbox):
    sleeper = sandbox.commands.run("exec sleep 3600", background=True, timeout=5)
    with pytest.raises(TimeoutException):
        sleeper.wait()
    until("the process to end", lambda: not sandbox.files.exists(f"/proc/{sleeper.pid}"))


def test_reattach_gives_the_missed_output_and_the_result(sandbox):
    pid = detach(sandbox, "read -r line; seq 500000; echo $line; exit 3", stdin=True)
    sandbox.commands.send_stdin(pid, "missed\n")
    until("the process to end", lambda: pid not in pids(sandbox))
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.connect(pid).wait()
    assert failed.value.exit_code == 3
    assert failed.value.stdout.endswith("500000\nmissed\n")
    assert not failed.value.stdout.startswith("1\n2\n"), "the backlog has no bound"


def test_pty(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=PATIENCE)
    screen = b""

    def type_until(keys, expected):
        nonlocal screen
        sandbox.pty.send_stdin(terminal.pid, keys)
        while expected not in screen:
            screen += next(output)[2] or b""

    output = iter(terminal)
    type_until(b"stty size\n", b"24 80")
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    type_until(b"stty size\n", b"50 132")
    # The program that waits must be the one that says so: a shell can lose an interrupt at exec.
    type_until(b"echo waits$((1 + 1)) >/tmp/pty; cat /tmp/pty -\n", b"waits2")
    type_until(b"\x03", b"^C")
    type_until(b"echo status=$?\n", b"status=130")
    sandbox.pty.send_stdin(terminal.pid, b"exit 0\n")
    assert terminal.wait().exit_code == 0
