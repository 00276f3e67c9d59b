"""Processes and terminals."""

import subprocess
import time

import pytest
from e2b import AuthenticationException, CommandExitException, PtySize, TimeoutException

from lab.guest import detach, sh
from lab.stalls import bytes_after_a_stall
from lab.util import COPPICE, PATIENCE, until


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


def test_children_that_keep_the_pipes_outlive_the_command_and_its_time_limit(node, sandbox):
    assert sh(sandbox, "cd /tmp && nohup sleep 987 >log 2>&1 & echo started") == "started"
    assert sh(sandbox, "(sleep 0.2; echo late) &") == "late"
    # It writes more than a pipe holds, once the command has ended.
    writer = "until [ -e later ]; do sleep 0.2; done; seq 100000 && touch wrote"
    node.cli(f"exec {sandbox.sandbox_id} --timeout 5 -- sh -c '({writer}) &'")
    time.sleep(3.5)
    sandbox.files.write("later", "")
    until("the child to finish", lambda: sandbox.files.exists("wrote"))
    assert sh(sandbox, "pkill -ecfx 'sleep 987'").endswith("1")


def test_a_reader_that_stalls_loses_nothing(node, sandbox, scale):
    size = scale(1_500_000, 40_000_000)
    arrived = bytes_after_a_stall(node, sandbox, size, seconds=scale(2, 75))
    assert arrived == dict.fromkeys(arrived, size)


def test_a_stalled_reader_holds_a_command_until_it_is_gone(node, sandbox):
    argv = [COPPICE, "exec", sandbox.sandbox_id, "--", "sh", "-c", "echo $$; exec cat /dev/zero"]

    def is_held():
        before = sandbox.files.read(f"/proc/{pid}/io")
        time.sleep(1)
        return sandbox.files.read(f"/proc/{pid}/io") == before

    with subprocess.Popen(argv, env=node.cli_env(), stdout=subprocess.PIPE) as client:
        try:
            pid = int(client.stdout.readline())
            until("the command to be held", is_held)
        finally:
            client.kill()
    until("the command to go on", lambda: not is_held())
    assert sandbox.commands.kill(pid)


def test_reattach_gives_the_missed_output_and_the_result(sandbox):
    pid = detach(sandbox, "read -r line; seq 500000; echo $line; exit 3", stdin=True)
    sandbox.commands.send_stdin(pid, "missed\n")
    until("the process to end", lambda: pid not in pids(sandbox))
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.connect(pid).wait()
    assert failed.value.exit_code == 3
    assert failed.value.stdout.endswith("500000\nmissed\n")
    assert not failed.value.stdout.startswith("1\n2\n"), "the backlog has no bound"


def test_a_result_says_that_output_was_not_kept(sandbox):
    pid = detach(sandbox, "read -r; head -c 2000000 /dev/zero", stdin=True)
    sandbox.commands.send_stdin(pid, "\n")
    until("the process to end", lambda: pid not in pids(sandbox))
    result = sandbox.commands.connect(pid).wait()
    remark = f"{2000000 - len(result.stdout)} bytes of output were dropped unread"
    assert (result.exit_code, result.error, result.stderr) == (0, remark, f"[coppice: {remark}]\n")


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
