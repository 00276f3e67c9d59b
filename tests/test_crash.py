"""Kills the server, or the host, at random points under load. --seed picks the sequence."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import pytest

from lab.census import await_one_vmm_each, no_leaks
from lab.guest import LIFETIME, connect, create, mark, marks

GONE = None


class Client:
    """Drives one sandbox, and keeps track of what the node has acknowledged."""

    def __init__(self, node, seed):
        self.node, self.chance = node, random.Random(seed)
        sandbox = create()
        self.id, self.marks = sandbox.sandbox_id, mark(sandbox)
        # While a request is unanswered, the states before and after it are both allowed.
        self.allowed = {"running"}
        self.snapshots, self.others, self.killed = [], [], []

    def change(self, state, path, status):
        self.allowed.add(state)
        self.node.api(
            "POST", path, {} if state == "paused" else {"timeout": LIFETIME}, status=status
        )
        self.allowed = {state}

    def step(self):
        api, path = self.node.api, f"/sandboxes/{self.id}"
        choice = self.chance.choice(["pause", "pause", "snapshot", "fork", "create", "rollback"])
        if self.allowed == {"paused"}:
            self.change("running", f"/v2{path}/connect", 201)
        elif self.others:
            other = self.others.pop()
            api("DELETE", f"/sandboxes/{other}", status=204)
            self.killed.append(other)
        elif choice == "pause":
            self.change("paused", f"{path}/pause", 204)
        elif choice == "fork":
            forked = api("POST", f"{path}/fork", {"count": 2, "timeout": LIFETIME}, status=201)
            self.others += [entry["sandbox"]["sandboxID"] for entry in forked]
        elif choice == "create":
            body = {"templateID": "base", "timeout": LIFETIME}
            self.others.append(api("POST", "/v2/sandboxes", body, status=201)["sandboxID"])
        elif choice == "rollback" and self.snapshots:
            api("POST", f"{path}/rollback", {"snapshotID": self.snapshots[-1]})
        else:
            self.snapshots.append(api("POST", f"{path}/snapshots", {}, status=201)["snapshotID"])

    def run(self, crashed, recovered):
        try:
            while not recovered.is_set():
                self.step()
        except httpx.TransportError:
            assert crashed.is_set(), "the connection broke before the crash"

    def check(self, power_was_cut):
        states = self.node.states()
        state = states.get(self.id, GONE)
        assert not states.keys() & set(self.killed)
        assert set(self.snapshots) <= self.node.snapshots()
        if power_was_cut:
            assert state == "paused" or (state is GONE and "running" in self.allowed)
        else:
            assert state in self.allowed
            assert set(self.others) <= states.keys()
        if state is not GONE:
            assert marks(connect(self.id)) == self.marks
        if self.snapshots:
            clone = create(self.snapshots[-1])
            assert marks(clone) == self.marks
            clone.kill()


def crash_under_load(node, chance, crash, power_was_cut):
    clients = [Client(node, chance.random()) for _ in range(2)]
    crashed, recovered = Event(), Event()
    with ThreadPoolExecutor() as pool:
        load = [pool.submit(client.run, crashed, recovered) for client in clients]
        time.sleep(chance.uniform(0.1, 6 if node.host.engine == "firecracker" else 2))
        crashed.set()
        try:
            crash()
        finally:
            recovered.set()
    for each in load:
        each.result()
    for client in clients:
        client.check(power_was_cut)

    await_one_vmm_each(node)
    node.clear()


def test_the_server_is_killed_at_random(node, scale, pytestconfig):
    chance = random.Random(pytestconfig.getoption("seed"))
    with no_leaks(node):
        for _ in range(scale(1, 50)):
            crash_under_load(node, chance, lambda: node.restart("KILL"), power_was_cut=False)


@pytest.mark.testhost("it cuts the host's power")
def test_the_power_is_cut_at_random(node, scale, pytestconfig):
    chance = random.Random(pytestconfig.getoption("seed"))
    with no_leaks(node):
        for _ in range(scale(1, 20)):
            crash_under_load(node, chance, node.power_cut, power_was_cut=True)
