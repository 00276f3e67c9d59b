"""The client commands."""

import os
import random
import subprocess
import time

import pytest

from lab.guest import boot_id, connect
from lab.terminal import terminal
from lab.util import COPPICE, call, until


def ids(entries):
    return [entry["sandboxID"] for entry in entries]


def test_start_ls_timeout_rm(node):
    name = node.cli_json("start --timeout 1h -e A=1 --metadata team=red")["sandboxID"]
    (info,) = node.cli_json("ls --metadata team=red")
    assert (info["sandboxID"], info["state"], info["alias"]) == (name, "running", "base")
    assert node.cli_json("ls --state paused") == []
    assert node.cli(f"exec {name} -- printenv A") == "1\n"
    node.cli(f"timeout {name} 2h")
    assert node.api("GET", f"/sandboxes/{name}")["endAt"] > info["endAt"]

    removed = node.try_cli(f"rm absent {name}")
    assert removed.status == 1
    assert "absent" in removed.err
    assert name not in node.cli("ls -q").split()


def test_exec_passes_everything_through(node, sandbox):
    run = f"exec {sandbox.sandbox_id}"
    script = "cat; echo $(id -un) $PWD $K >&2; exit 9"
    done = node.try_cli(f"{run} -u root -w /tmp -e K=v -- sh -c '{script}'", stdin="input")
    assert (done.status, done.out, done.err) == (9, "input", "root /tmp v\n")
    assert node.cli(f"{run} -- printf '%s|' 'a b' '$HOME'") == "a b|$HOME|"
    assert node.try_cli(f"{run} -- no-such-program").status == 127
    assert node.try_cli(f"{run} --timeout 1 -- sleep 3600").status == 124
    assert node.try_cli("exec absent -- true").status == 125


def test_exec_waits_on_streams_that_are_set_not_to_block(node, sandbox):
    (stdin, feed), (drain, stdout) = os.pipe(), os.pipe()
    for end in (stdin, stdout):
        os.set_blocking(end, False)
    argv = [COPPICE, "exec", sandbox.sandbox_id, "--", "cat", "long", "-"]
    sandbox.files.write("long", bytes(200_000))
    with subprocess.Popen(argv, env=node.cli_env(), stdin=stdin, stdout=stdout) as client:
        os.close(stdin)
        os.close(stdout)
        time.sleep(1)
        os.write(feed, b"input")
        os.close(feed)
        with open(drain, "rb") as output:
            assert output.read() == bytes(200_000) + b"input"
    assert client.returncode == 0


def test_an_env_file(node, sandbox, tmp_path):
    file = tmp_path / ".env"
    file.write_bytes(
        b'\xef\xbb\xbfA="say \\"hi\\""\r\nB= # none\r\nC="1\r\n2"\r\nD=$HOME\r\nE=file'
    )
    run = f"exec {sandbox.sandbox_id} --env-file {file} -e E=flag -- printenv -0 A B C D E"
    assert node.cli(run).split("\0") == ['say "hi"', "", "1\n2", "$HOME", "flag", ""]


def test_run_removes_its_sandbox_also_on_ctrl_c(node):
    before = node.states()
    assert node.cli("run base -- echo hello") == "hello\n"
    with terminal(node, "run base -- sh -c 'echo started; exec sleep 3600'") as screen:
        screen.expect("started")
        screen.type("\x03")
        assert screen.wait() > 128
    assert node.states() == before


def test_upload_and_download(node, sandbox, tmp_path):
    name, source = sandbox.sandbox_id, tmp_path / "source"
    (source / "inner").mkdir(parents=True)
    (source / "inner/data").write_bytes(random.randbytes(300_000))
    (source / "inner/data").chmod(0o750)
    (source / "link").symlink_to("inner/data")
    node.cli(f"upload {name} {source} project")
    node.cli(f"download {name} project {tmp_path}/copy")
    assert call("diff", "-r", "--no-dereference", source, tmp_path / "copy") == b""
    assert (tmp_path / "copy/inner/data").stat().st_mode & 0o777 == 0o750

    node.cli(f"upload {name} - piped", stdin="text")
    assert node.cli(f"download {name} piped -") == sandbox.files.read("piped") == "text"
    assert node.try_cli(f"download {name} absent {tmp_path}/absent").status == 1
    assert not (tmp_path / "absent").exists()


def test_connect_is_a_terminal(node, sandbox):
    with terminal(node, f"connect {sandbox.sandbox_id}") as screen:
        screen.expect("$ ")
        raw = screen.settings()
        screen.type("stty size\r")
        screen.expect("30 100")
        screen.resize(40, 120)

        def resized():
            screen.type("echo size=$(stty size).$((1 + 1))\r")
            return "size=40 120" in screen.expect(".2")

        until("the new size", resized)
        screen.type("exit 3\r")
        assert screen.wait() == 3
        assert screen.settings() != raw


def test_a_terminal_gets_a_table(node, sandbox):
    with terminal(node, "ls") as screen:
        heading = screen.expect(sandbox.sandbox_id)
        assert "STATE" in heading.upper()
        assert "{" not in heading
        assert screen.wait() == 0


def test_pause_resume_fork_snapshot_rollback(node):
    name = node.cli("start -q --timeout 1h").strip()
    sandbox = connect(name)
    sandbox.files.write("note", "first")
    snapshot = node.cli_json(f"snapshot create {name} --name saved")
    assert node.cli_json(f"snapshot ls --sandbox {name}") == [snapshot]
    sandbox.files.write("note", "second")

    children = ids(node.cli_json(f"fork {name} --count 2"))
    assert [node.cli(f"download {child} note -") for child in children] == ["second"] * 2
    node.cli(f"rm {' '.join(children)}")

    node.cli(f"pause {name}")
    assert ids(node.cli_json("ls --state paused")) == [name]
    assert node.try_cli(f"pause {name}").status == 1
    assert node.cli_json(f"resume {name} --timeout 1h")["sandboxID"] == name
    assert sandbox.files.read("note") == "second"

    first_boot = boot_id(sandbox)
    node.cli(f"rollback {name} saved")
    assert (sandbox.files.read("note"), boot_id(sandbox)) == ("first", first_boot)
    node.cli(f"rm {name}")
    node.cli("snapshot rm saved")
    assert node.cli_json("snapshot ls") == []


def test_auth(node, tmp_path):
    env = {"HOME": str(tmp_path), "COPPICE_DATA_DIR": str(tmp_path / "none")}
    stored = tmp_path / ".config/coppice/auth.json"
    wrong = node.try_cli(f"auth --url {node.url} --api-key e2b_00", env=env)
    assert (wrong.status, stored.exists()) == (1, False)
    assert "key" in wrong.err.lower()

    assert node.try_cli(f"auth --url {node.url}", stdin=f"{node.key}\n", env=env).status == 0
    assert stored.stat().st_mode & 0o777 == 0o600
    assert '"base"' in node.try_cli("template ls", env=env).out
    assert node.try_cli("auth --forget", env=env).status == 0
    assert not stored.exists()


def test_a_node_that_is_down_is_named(node):
    done = node.try_cli("ls --url http://127.0.0.1:1")
    assert done.status == 1
    assert "127.0.0.1:1" in done.err


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion(node, shell):
    assert "rollback" in node.cli(f"completion {shell}")
