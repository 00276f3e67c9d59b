"""The state after each command, and a run as a trainer handles it."""

import json
import time

import pytest
from e2b import TimeoutException

from lab.guest import connect, create, detach, fork, mark, marks, sh
from lab.util import until

TURNS = {"coppice.turns": "on"}


def turns(node, sandbox):
    return [it["turn"] for it in node.cli_json(f"turns {sandbox.sandbox_id}")]


def at_turn(node, sandbox, turn, flags=""):
    (child,) = node.cli_json(f"fork {sandbox.sandbox_id} --turn {turn} {flags}")
    return connect(child["sandboxID"])


def test_any_turn_comes_back_with_its_memory(node):
    sandbox = create(metadata=TURNS | {"run": "turns"})
    name, first = sandbox.sandbox_id, mark(sandbox)
    # With no pause in between, so that this would be in the first turn if it did not wait.
    sandbox.files.write("between", "")
    pid = detach(sandbox, "exec sleep 1000")
    third = mark(sandbox)
    assert turns(node, sandbox) == [1, 2, 3]
    record = node.api("GET", f"/sandboxes/{name}/record")
    assert [it["turn"] for it in record["commands"]] == [1, 2, 3]
    assert "/home/user/between" not in node.cli(f"changes {name} --turn 1")
    between = node.cli_json(f"changes {name} --turn 2 --from {name}@1")
    assert between == [{"path": "/home/user/between", "change": "added"}]

    node.cli(f"rollback {name} --turn 1")
    assert (marks(sandbox), sandbox.commands.list()) == (first, [])
    node.restart()
    sh(sandbox, "true")
    assert turns(node, sandbox) == [1, 2, 3, 4, 5]
    sandbox.kill()
    node.cli("gc")

    child = at_turn(node, sandbox, 3, "--metadata try=2")
    assert (marks(child), [it.pid for it in child.commands.list()]) == (third, [pid])
    (grandchild,) = fork(child, 1)
    record = node.api("GET", f"/sandboxes/{child.sandbox_id}/record")
    assert (record["parentTurn"], turns(node, child)) == (3, [1])
    assert record["metadata"] == TURNS | {"run": "turns", "try": "2"}
    family = node.api("GET", f"/records?family={name}")
    assert [it["ancestors"] for it in family] == [[name, child.sandbox_id], [name], []]
    assert family[0]["sandboxID"] == grandchild.sandbox_id
    assert "from 1 to 5" in node.error(404, "POST", f"/sandboxes/{name}/fork", {"turn": 9})
    for each in (sandbox, child):
        node.cli(f"turns {each.sandbox_id} --rm")
    assert turns(node, sandbox) == []


def test_turns_are_small_and_go_when_their_time_is_up(node, scale):
    with node.configured("--cache-time 2"):
        before, count = node.layers(), scale(4, 60)
        sandbox = create(metadata=TURNS | {"coppice.turnSeconds": "4"})
        for step in range(count):
            sh(sandbox, f"echo {step} >>log")
        listed = node.cli_json(f"turns {sandbox.sandbox_id}")
        assert max(it["storedBytes"] for it in listed[1:]) <= 4 << 20
        assert sum(node.layers_since(before).values()) <= count * (4 << 20)
        # The retention starts at its end.
        time.sleep(5)
        assert sh(at_turn(node, sandbox, 2, "--metadata coppice.turns=off"), "cat log") == "0\n1"
        node.clear()
        assert node.cli_json(f"turns {sandbox.sandbox_id}")[0]["expiresAt"]
        until("their layers to be freed", lambda: not node.layers_since(before))
        assert turns(node, sandbox) == []


def test_a_turn_that_cannot_be_captured_does_not_stop_the_episode(node):
    sandbox, plain = create(metadata=TURNS), create()
    with node.fault("fail capture.save"):
        made = mark(sandbox)
        assert turns(node, sandbox) == []
    assert (marks(sandbox), turns(node, sandbox)) == (made, [2])
    with pytest.raises(TimeoutException):
        sh(sandbox, "sleep 100", timeout=2)
    until("the turn of a command that timed out", lambda: turns(node, sandbox) == [2, 3])
    assert "turn 1 was not captured" in node.cli(f"logs {sandbox.sandbox_id}")
    node.cli(f"turns {sandbox.sandbox_id} --rm")
    assert "coppice.turns=on" in node.try_cli(f"fork {plain.sandbox_id} --turn 1").err
    body = {"templateID": "base", "metadata": {"coppice.turns": "yes please"}}
    assert "`on` or `off`" in node.error(400, "POST", "/sandboxes", body)


def test_a_run_is_paused_and_resumed_with_its_time(node):
    run = [create(metadata={"run": "7"}) for _ in range(2)]
    other, made = create(metadata={"run": "70"}), mark(run[0])
    end = run[0].get_info().end_at
    node.cli("pause --metadata run=7")
    node.cli("pause --metadata run=7")
    paused = {it.sandbox_id: "paused" for it in run}
    assert node.states() == paused | {other.sandbox_id: "running"}
    node.cli("resume --metadata run=7")
    assert set(node.states().values()) == {"running"}
    assert (marks(run[0]), (run[0].get_info().end_at - end).total_seconds() > -2) == (made, True)


def test_a_run_is_exported_with_its_rewards_and_output(node):
    labels = {"run": "export & more", "coppice.output": "on"}
    good, crashed = create(metadata=labels), create(metadata=labels)
    sh(good, "echo out; echo err >&2")
    sh(good, "seq 100000")
    node.cli(f"exec {good.sandbox_id} -- echo 'a b' \"c'd\"")
    detach(crashed, "sleep 1; /.coppice/bin/reboot -f", user="root")
    until("the crash", lambda: crashed.sandbox_id not in node.states())
    node.cli(f"reward {good.sandbox_id} 0.1")
    node.cli(f"reward {crashed.sandbox_id} -1")
    good.kill()

    def export(flags=""):
        lines = node.cli(f"export --metadata 'run=export & more' {flags}").splitlines()
        return [json.loads(line) for line in lines]

    last, first = export()
    assert [(it["reward"], it["fault"]) for it in (first, last)] == [(0.1, None), (-1, "guest")]
    short, long, quoted = first["commands"]
    assert short["output"] == {"stdout": "out\n", "stderr": "err\n", "omittedBytes": 0}
    text, omitted = long["output"]["stdout"], long["output"]["omittedBytes"]
    assert (text[:4], text[-7:], len(text) + omitted) == ("1\n2\n", "100000\n", 588895)
    assert (quoted["command"], quoted["exitCode"]) == ("echo 'a b' \"c'd\"", 0)
    assert export("--fault guest,machine") == export(f"--since {last['startedAt']}") == [last]
    assert export("--fault none --since 1h") == export(f"--until {last['startedAt']}") == [first]
    run = next(it for it in node.api("GET", "/runs") if it["value"] == labels["run"])
    assert (run["faults"], run["meanReward"]) == ({"guest": 1, "none": 1}, -0.45)
    assert "no record" in node.error(404, "PUT", "/sandboxes/nobody/reward", {"reward": 1})
    assert "guest, machine" in node.error(400, "GET", "/records/export?fault=host")


def test_a_size_beside_an_image_is_refused_if_the_node_names_none(node):
    body = {"templateID": "base", "metadata": {"image": "python:3.12", "size": "lg"}}
    assert "--size-class" in node.error(400, "POST", "/sandboxes", body)


@pytest.mark.long("it writes and reads 100,000 records")
def test_a_large_run_is_exported_in_bounded_memory(node, host):
    if host.engine != "qemu":
        pytest.skip("the test host's catalog is out of reach")
    sandbox = create(metadata={"run": "large"})
    sh(sandbox, f"true {'x' * 1900}")
    sandbox.kill()
    copies = f"""
        WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 99999)
        INSERT INTO histories (id, owner, started_at, ended_at, summary)
        SELECT 'copy' || i, owner, started_at, ended_at,
            json_set(summary, '$.sandboxID', 'copy' || i)
        FROM n, histories WHERE id = '{sandbox.sandbox_id}';
        INSERT INTO events SELECT id, at, event FROM histories, events
        WHERE id LIKE 'copy%' AND sandbox = '{sandbox.sandbox_id}' ORDER BY id, events.rowid
    """
    node.api("GET", "/records")

    def sql(script):
        run = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.stdin.read())"
        with node.stopped():
            host.run(f"python3 -c '{run}' {node.data}/catalog.db", script.encode())

    def peak_kib():
        return int(host.run(f"grep VmHWM /proc/{node.pid}/status").split()[1])

    sql(copies)
    before, ids = peak_kib(), set()
    url, headers = f"{node.url}/records/export?metadata=run=large", {"X-API-Key": node.key}
    with node.http.stream("GET", url, headers=headers) as export:
        for record in map(json.loads, export.iter_lines()):
            assert record["commands"][0]["exitCode"] == 0
            ids.add(record["sandboxID"])
    assert (len(ids), peak_kib() - before < 32 << 10) == (100_000, True)
    sql("DELETE FROM histories WHERE id LIKE 'copy%'")
