"""The Python package in python/coppice."""

import asyncio
import io
import subprocess
import sys
import tarfile
from datetime import timedelta

import pytest
from coppice import AsyncSandbox, Carry, CarryException, Change, Outcomes, Sandbox
from e2b import (
    AuthenticationException,
    InvalidArgumentException,
    RateLimitException,
    SandboxException,
    SandboxNotFoundException,
    TimeoutException,
)

from lab.guest import LIFETIME, sh

# Each of these characters means something in a query.
RUN = {"run": "a&b=c %41+é", "a b%20": "/?#"}


def names(tar):
    with tarfile.open(fileobj=io.BytesIO(tar)) as opened:
        return opened.getnames()


def test_changes_are_listed_downloaded_and_carried(node, tmp_path):
    policy = Sandbox.create(timeout=LIFETIME)
    sh(policy, "mkdir work; echo 1 >work/a; echo 2 >work/conftest.py; echo 3 >other; rm .profile")
    assert policy.get_changes(exclude="/home/user/work") == [
        Change("/home/user/.profile", "deleted"),
        Change("/home/user/other", "added"),
    ]
    snapshot = policy.create_snapshot("me-saved").snapshot_id
    Sandbox.download_snapshot_changes(snapshot, tmp_path / "a.tar", paths=["/home/user/other"])
    assert names((tmp_path / "a.tar").read_bytes()) == ["home/user/other"]
    with pytest.raises(SandboxNotFoundException, match="nobody"):
        policy.download_changes(tmp_path / "a.tar", against="nobody")
    assert [(it.name, len(names(it.read_bytes()))) for it in tmp_path.iterdir()] == [("a.tar", 1)]

    carry = Carry(policy, "/home/user/work", exclude=["**/conftest.py"])
    grader = Sandbox.create(carry=carry, drives={"/mnt/saved": snapshot}, timeout=LIFETIME)
    assert sh(grader, "find * -type f; cat /mnt/saved/home/user/other") == "work/a\n3"
    assert grader.connection_config.request_timeout == policy.connection_config.request_timeout

    sh(policy, "truncate -s 1T huge")
    with pytest.raises(CarryException, match="larger than its disk"):
        Sandbox.create(carry=Carry(policy.sandbox_id, "/home/user/huge"))
    with pytest.raises(SandboxException, match="on no disk") as wrong:
        Sandbox.create(carry=Carry(policy, "/proc"))
    assert (type(wrong.value), wrong.value.status_code) == (SandboxException, 400)


def test_turns_are_forked_and_a_run_is_handled_asynchronously(node):
    async def main():
        parent = await AsyncSandbox.create(None, LIFETIME, RUN, turns=True, turn_seconds=600)
        name = parent.sandbox_id
        for step in (1, 2):
            await parent.commands.run(f"echo {step} >>log")
        assert [(it.turn, it.expires_at) for it in await parent.get_turns()] == [
            (1, None),
            (2, None),
        ]
        await parent.rollback(turn=1)
        assert await parent.files.read("log") == "1\n"
        await parent.kill()
        assert (await AsyncSandbox.get_turns(name))[0].expires_at

        own = {"try": "2", "coppice.turns": "off"}
        (child,) = await AsyncSandbox.fork(name, LIFETIME, turn=2, metadata=own)
        assert await child.files.read("log") == "1\n2\n"
        record = await child.get_record()
        assert (record.ancestors, record.parent_turn, record.metadata["try"]) == ([name], 2, "2")
        tar = io.BytesIO()
        await AsyncSandbox.download_changes(name, tar, turn=1)
        assert names(tar.getvalue()) == ["home/user/log"]
        await AsyncSandbox.delete_turns(name)
        with pytest.raises(SandboxNotFoundException):
            await AsyncSandbox.fork(name, turn=2)

        for action, states in [
            (AsyncSandbox.pause_all, ["paused"]),
            (AsyncSandbox.resume_all, ["running"]),
            (AsyncSandbox.kill_all, []),
        ]:
            assert await action(RUN) == Outcomes([child.sandbox_id], {})
            assert list(node.states().values()) == states
        exported = [it.sandbox_id async for it in AsyncSandbox.export(RUN, family=name)]
        assert exported == [child.sandbox_id, name]

    asyncio.run(main())


def test_records_are_read_with_the_key_and_url_that_were_given(node, monkeypatch):
    key = node.cli_json("key create trainer --max-sandboxes 2")["key"]
    given = {"api_key": key, "api_url": node.url, "sandbox_url": node.url}
    monkeypatch.setenv("E2B_API_KEY", "e2b_" + "0" * 40)
    good = Sandbox.create(timeout=LIFETIME, metadata=RUN, output=True, **given)
    children = good.fork(count=2, timeout=LIFETIME)
    assert {type(it) for it in children} == {Sandbox, RateLimitException}
    (crashed,) = (it for it in children if isinstance(it, Sandbox))
    # Python takes U+2028 and U+0085 for line ends, and JSON Lines does not.
    sh(good, r"printf 'a\xe2\x80\xa8b\xc2\x85'; seq 100000 >&2")
    good.set_reward(0.5)
    with pytest.raises(TimeoutException, match="fault: guest"):
        sh(crashed, "/.coppice/bin/reboot -f; sleep 100", user="root")
    Sandbox.set_reward(crashed.sandbox_id, -1, **given)

    last, first = Sandbox.export(RUN, **given)
    assert (first.reward, first.fault, first.commands[0].exit_code) == (0.5, None, 0)
    assert first.commands[0].output.stdout == "a\u2028b\x85"
    assert (last.reward, last.fault, last.end_reason) == (-1, "guest", "lost")
    assert "reset" in Sandbox.get_record(crashed.sandbox_id, **given).fault_evidence

    def found(**filters):
        return [it.sandbox_id for it in Sandbox.export(**filters, **given)]

    between = last.started_at - timedelta(microseconds=1)
    assert found(fault=["guest", "machine"]) == found(since=between) == [crashed.sandbox_id]
    naive = between.astimezone().replace(tzinfo=None)
    assert found(end_reason="none") == found(until=naive) == [good.sandbox_id]
    with pytest.raises(AuthenticationException):
        Sandbox.get_record(good.sandbox_id)
    assert good.kill_all(RUN).done == [good.sandbox_id]
    node.cli("key revoke trainer")


def test_what_would_be_misread_is_refused():
    for wrong, why in [
        (lambda: Carry("id", "/a,/b"), "has a comma"),
        (lambda: Carry("id", "/a", exclude=["/a/{b,c}"]), "has a comma"),
        (lambda: Carry("id", ["/a", "!/a/b"]), "must begin with /"),
        (lambda: Carry("id", "/a "), "white space"),
        (lambda: Carry("id", []), "at least one"),
        (lambda: Sandbox.get_changes("id", paths="/a,b"), "has a comma"),
        (lambda: Sandbox.create(drives={"/a,b": "id"}), "has a comma"),
        (lambda: Sandbox.create(metadata={"coppice.turns": "off"}, turns=True), "not both"),
        (lambda: Sandbox.set_reward("id", float("nan")), "finite"),
    ]:
        with pytest.raises(InvalidArgumentException, match=why):
            wrong()
    with pytest.raises(TypeError, match="'faults'"):
        Sandbox.export(faults="guest")
    with pytest.raises(SandboxException, match="at least one pair"):
        Sandbox.kill_all({})


TYPED = """
from typing import assert_type
from coppice import AsyncSandbox, Change, Record, Sandbox

with Sandbox.create(turns=True) as one:
    assert_type(one.fork(turn=1), list[Sandbox | Exception])
    assert_type(Sandbox.connect("id").get_record(), Record)
    assert_type(Sandbox.get_changes("id", paths="/a"), list[Change])
    assert_type(next(Sandbox.export(fault="none")), Record)
    one.set_reward("1")  # type: ignore[arg-type]
    Sandbox.get_record()  # type: ignore[call-arg]

async def main() -> None:
    async with await AsyncSandbox.connect("id") as other:
        assert_type(await other.fork(), list[AsyncSandbox | Exception])
        assert_type([it async for it in AsyncSandbox.export()], list[Record])
"""


@pytest.mark.long("mypy reads all of the SDK")
def test_a_type_checker_knows_each_form_of_a_call(tmp_path):
    mypy = [sys.executable, "-m", "mypy", "--strict", "-c", TYPED]
    subprocess.run(mypy, cwd=tmp_path, check=True)
