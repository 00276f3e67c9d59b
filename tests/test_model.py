"""Random concurrent operations on shared sandboxes, with a fault at each step in turn.

The model knows which sandboxes and snapshots must exist, and which files each must hold in its
memory and on its disk. Where operations overlap it keeps only what holds in either order.
"""

import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx
import pytest

from lab.census import await_one_vmm_each, no_leaks
from lab.guest import LIFETIME, connect, route, sh
from lab.util import REPO

# Each step, and operations that reach it.
STEPS = {
    **dict.fromkeys(
        ["start.network", "start.disk", "start.memory", "start.vm", "start.envd", "record.begin"],
        ("create", "fork", "rollback", "cycle"),
    ),
    **dict.fromkeys(
        ["capture.begin", "capture.stop", "capture.save", "capture.seal", "capture.fold"],
        ("fork", "snapshot", "cycle"),
    ),
    **dict.fromkeys(["pause.data", "pause.record", "pause.sync"], ("cycle",)),
    **dict.fromkeys(["keep.data", "keep.record"], ("snapshot",)),
    "checkpoint.record": ("fork", "snapshot"),
    **dict.fromkeys(["merge.write", "merge.restack"], ("snapshot", "cycle")),
}
# Without --long, only these are tried. The simulation tries every step over a fake machine, so they
# are the steps that hold parts of a real VM, and a late one of a pause and of a merge.
USUAL_STEPS = {
    ("qemu", "fail"): [
        *(step for step in STEPS if step.startswith(("start.", "capture."))),
        *("pause.sync", "merge.restack"),
    ],
    ("qemu", "crash"): ["start.vm", "capture.save"],
    ("firecracker", "fail"): ["capture.save"],
    ("firecracker", "crash"): ["start.vm"],
}
# Other files inject their faults at these.
OTHER_STEPS = ["adopt.begin", "capture.unpinned", "expiry.begin"]
OPERATIONS = (
    *("create", "fork", "snapshot", "forget", "rollback", "pause", "resume", "cycle"),
    *("write", "write", "write", "timeout", "kill"),
)


@dataclass
class Box:
    token: str
    files: set[str]
    # Rewinds under way, and ever begun. What overlaps one may or may not be undone by it.
    rewinding: int = 0
    rewinds: int = 0
    doomed: bool = False

    def epoch(self):
        return object() if self.rewinding else self.rewinds


@dataclass
class Model:
    node: object
    # How many sandboxes are kept from one fault to the next.
    population: int
    boxes: dict[str, Box] = field(default_factory=dict)
    snapshots: dict[str, set[str]] = field(default_factory=dict)
    forgotten: set[str] = field(default_factory=set)
    names: itertools.count = field(default_factory=itertools.count)

    def call(self, name, method, path, body=None, refusals=()):
        """The answer to a request that succeeded, or None if it failed for an allowed reason."""
        answer = self.node.request(method, path, body)
        if answer.is_success:
            return answer.json() if answer.content else {}
        gone = answer.status_code == 404 and name and self.boxes[name].doomed
        injected = "injected fault" in answer.text
        assert gone or injected or answer.status_code in refusals, f"{path}: {answer.text}"
        return None

    def post(self, name, action, body, refusals=(409,)):
        return self.call(name, "POST", f"/sandboxes/{name}/{action}", body, refusals)

    def add(self, sandbox, files):
        self.boxes[sandbox["sandboxID"]] = Box(sandbox["envdAccessToken"], set(files))

    def capture(self, name, action, body):
        """The answer, and the files that what was captured must hold."""
        box = self.boxes[name]
        epoch, files = box.epoch(), set(box.files)
        answer = self.post(name, action, body)
        return answer, files if epoch == box.epoch() else set()

    @contextmanager
    def rewind(self, name):
        box = self.boxes[name]
        box.rewinding, box.rewinds = box.rewinding + 1, box.rewinds + 1
        try:
            yield box
        finally:
            box.rewinding -= 1

    def create(self, _name, chance):
        source = chance.choice([*self.snapshots, "base"])
        files, lifetime = self.snapshots.get(source, ()), {"timeout": LIFETIME}
        body = {"templateID": source, "autoResume": {"enabled": chance.random() < 0.5}, **lifetime}
        if sandbox := self.call(None, "POST", "/v2/sandboxes", body, refusals=(404,)):
            self.add(sandbox, files)

    def fork(self, name, chance):
        children, files = self.capture(
            name, "fork", {"count": chance.randint(1, 2), "timeout": LIFETIME}
        )
        for child in children or ():
            if "sandbox" in child:
                self.add(child["sandbox"], files)
            else:
                assert "injected fault" in child["error"]["message"]

    def snapshot(self, name, _chance):
        snapshot, files = self.capture(name, "snapshots", {})
        if snapshot:
            self.snapshots[snapshot["snapshotID"]] = files

    def forget(self, _name, chance):
        snapshot = chance.choice([*self.snapshots, "absent"])
        self.snapshots.pop(snapshot, None)
        if self.call(None, "DELETE", f"/templates/{snapshot}", refusals=(404,)) is not None:
            self.forgotten.add(snapshot)

    def rollback(self, name, chance):
        snapshot = chance.choice([*self.snapshots, "base"])
        files = set(self.snapshots.get(snapshot, ()))
        with self.rewind(name) as box:
            box.files, rewinds = box.files & files, box.rewinds
            done = self.post(name, "rollback", {"snapshotID": snapshot}, refusals=(404,))
            if done and (box.rewinding, box.rewinds) == (1, rewinds):
                box.files = files

    def pause(self, name, _chance):
        self.post(name, "pause", {})

    def resume(self, name, _chance):
        self.post(name, "connect", {"timeout": LIFETIME}, refusals=())

    def cycle(self, name, chance):
        self.pause(name, chance)
        self.resume(name, chance)

    def timeout(self, name, _chance):
        self.post(name, "timeout", {"timeout": LIFETIME}, refusals=(404,))

    def write(self, name, _chance):
        box = self.boxes[name]
        epoch, number = box.epoch(), next(self.names)
        for path in (f"/dev/shm/model/{number}", f"/home/user/model/{number}"):
            answer = self.node.http.post(
                f"{self.node.url}/files",
                params={"path": path},
                files={"file": f"{path}\n".encode()},
                headers={**route(name, 49983), "X-Access-Token": box.token},
            )
            assert answer.status_code in (200, 502) or "injected fault" in answer.text, answer.text
            if answer.is_success and epoch == box.epoch():
                box.files.add(path)

    def kill(self, name, _chance):
        self.boxes[name].doomed = True
        self.call(name, "DELETE", f"/sandboxes/{name}")

    def living(self):
        return [name for name, box in list(self.boxes.items()) if not box.doomed]

    def act(self, chance, operations, count, crashes):
        # After a crash, an unanswered request may or may not have taken effect.
        with suppress(*[httpx.TransportError] * crashes):
            for _ in range(count):
                name = chance.choice(self.living() or [None])
                getattr(self, chance.choice(operations) if name else "create")(name, chance)

    def check(self, chance, crashed):
        """Every sandbox can still be paused, resumed and read, and no other exists."""
        node = self.node
        states, snapshots = node.states().keys(), node.snapshots()
        assert states >= set(self.living()), "a sandbox is gone"
        assert snapshots >= self.snapshots.keys(), "a snapshot is gone"
        assert not snapshots & self.forgotten
        if not crashed:
            assert states == set(self.living()), "a failed or killed sandbox is listed"
        await_one_vmm_each(node)

        keep = self.living()
        chance.shuffle(keep)
        for name in keep:
            self.cycle(name, chance)
            read = "sync; echo 1 >/proc/sys/vm/drop_caches; cat {/dev/shm,/home/user}/model/*; :"
            assert set(sh(connect(name), read, user="root").split()) >= self.boxes[name].files
        for name in states - set(keep[: self.population]):
            node.api("DELETE", f"/sandboxes/{name}", status=204)
        self.boxes = {name: self.boxes[name] for name in keep[: self.population]}


def test_every_step_of_the_orchestrator_is_listed():
    source = "".join(path.read_text() for path in REPO.glob("crates/*/src/**/*.rs"))
    steps = re.findall(r'\.(?:done|fails_at)\("(\w+)"\)', source)
    assert sorted(steps) == sorted(step.partition(".")[2] for step in [*STEPS, *OTHER_STEPS])


@pytest.mark.parametrize("kind", ["fail", "crash"])
def test_a_fault_at_each_step_leaves_nothing_stuck_or_leaked(node, host, kind, scale, pytestconfig):
    chance = random.Random(f"{pytestconfig.getoption('seed')} {kind}")
    steps = list(STEPS) if pytestconfig.getoption("long") else USUAL_STEPS[host.engine, kind]
    model, crashes = Model(node, population=scale(1, 3)), kind == "crash"

    def client(operations, count):
        return random.Random(chance.random()), operations, count, crashes

    with no_leaks(node), ThreadPoolExecutor() as pool:
        for step in chance.sample(steps, len(steps)):
            model.act(chance, ("write",), 2, crashes=False)
            fault = f"{kind} {step}"
            host.put(node.fault_file, fault.encode())
            try:
                others = [
                    pool.submit(model.act, *client(OPERATIONS, scale(1, 2)))
                    for _ in range(scale(1, 2))
                ]
                for _ in range(60):
                    if host.attempt(f"grep -q 'fault: {fault}' {node.log}").status == 0:
                        break
                    model.act(*client(("resume",), 1))
                    model.act(*client(STEPS[step], 1))
                else:
                    pytest.fail(f"nothing reached {step}")
                for each in others:
                    each.result()
            finally:
                host.run(f"rm {node.fault_file}")
            if crashes:
                node.await_exit()
                node.start()
            model.check(chance, crashes)
