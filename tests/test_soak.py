"""More demand than memory, for a long time. `make soak` runs it."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import RateLimitException

from lab.census import no_leaks, status
from lab.guest import create, mark, marks, sh
from lab.memory import Agent, events
from lab.plot import draw, sampled
from lab.util import LOGS

# The test host has little memory for this test. Elsewhere a cgroup is the limit.
LIMIT = {"qemu": "--memory-limit 1024", "firecracker": ""}
CLIENTS = {"qemu": 24, "firecracker": 9}
THINK_SECONDS = {"qemu": 45, "firecracker": 150}
HEAP_MIB = 60


def thinker(sandbox, think):
    """The agent is outside, and the sandbox is idle between its turns."""
    sums = sh(sandbox, f"yes $RANDOM | head -c {HEAP_MIB}M | tee /dev/shm/state | cksum")
    before = mark(sandbox)
    for _ in range(2):
        think()
        assert marks(sandbox) == before
    assert sh(sandbox, "cksum </dev/shm/state") == sums


def inmate(sandbox, think):
    """The agent is inside, and waits with a command open."""
    agent = Agent(sandbox, HEAP_MIB)
    think()
    think()
    agent.check()


def test_soak(node, host, pytestconfig):
    if not (minutes := pytestconfig.getoption("soak")):
        pytest.skip("it takes half an hour: make soak")
    end, counts = time.monotonic() + 60 * minutes, Counter()

    think = THINK_SECONDS[host.engine]

    def client(seed):
        chance = random.Random(seed)
        time.sleep(chance.uniform(0, 2 * think))
        while time.monotonic() < end:
            try:
                sandbox = create()
            except RateLimitException:
                counts["refused, and asked again"] += 1
                continue
            episode = chance.choice([thinker, inmate])
            episode(sandbox, lambda: time.sleep(chance.uniform(0.4, 1.6) * think))
            counts[episode.__name__] += 1
            counts["hibernated"] += events(node, sandbox).count("hibernated")
            assert sandbox.kill()

    def node_kib():
        return int(status(host, node.pid)["RssAnon"].split()[0])

    def oom_kills():
        return host.run("grep oom_kill /proc/vmstat")

    flags = f"{LIMIT[host.engine]} --hibernate-after 5"
    with node.configured(flags, "COPPICE_LOG=trace"), no_leaks(node):
        kills, before = oom_kills(), node_kib()
        with sampled(node) as samples, ThreadPoolExecutor(CLIENTS[host.engine]) as pool:
            try:
                list(pool.map(client, range(CLIENTS[host.engine])))
            finally:
                draw(samples, LOGS / f"{host.engine}-soak.svg")
        most = {key: max(it[key] for it in samples) for key in samples[0] if key != "pressure"}
        print(f"\n{dict(counts)}\nat most {most}\n{Counter(it['pressure'] for it in samples)}")
        print(f"the node grew from {before} to {node_kib()} KiB")
        assert oom_kills() == kills
        assert {entry["endReason"] for entry in node.listing("/records")} == {"killed"}
        assert node_kib() < before + (32 << 10)
        assert counts["hibernated"] > 0
        assert most["waiting"] > 0
