"""The Harbor plug-in in python/coppice_harbor. test_examples.py has its plainest run."""

import os
import shutil
from pathlib import Path

import pytest

from lab import images
from lab.host import OUTSIDE
from lab.mirror import URL
from lab.packages import DATE, OLD
from lab.programs import HARBOR, INSTALLED, rewards, run, trials
from lab.util import REPO

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("building", "registry")]

COMPOSE = """
services:
  main:
    depends_on: [numbers]
  numbers:
    build: .
    command: httpd -f -h /app
"""


@pytest.fixture
def task(tmp_path):
    return shutil.copytree(Path(__file__).with_name("task"), tmp_path / "task")


def harbor(task, *more):
    shutil.rmtree(task.parent / "jobs", ignore_errors=True)
    options = ["--path=task", "--agent=oracle", "--env=coppice_harbor:Coppice"]
    run(task.parent, HARBOR, "run", *options, *more)


def require(task, condition):
    """Makes the solution fail unless a shell condition holds."""
    solution = task / "solution/solve.sh"
    first, rest = solution.read_text().split("\n", 1)
    solution.write_text(f"{first}\n{condition} || exit\n{rest}")


def test_a_task_is_set_up_once_and_each_trial_has_its_own_copy(node, host, task):
    images.publish(host, "debian", images.debian_layer())
    (task / "environment/.dockerignore").write_text("# notes\r\nsecret*\r\n")
    (task / "environment/secret.txt").write_text("hidden")
    with (task / "environment/Dockerfile").open("a") as file:
        file.write("COPY . /context\nRUN chown 1000 /app/answer\nUSER user\n")
    with (task / "task.toml").open("a") as file:
        file.write('storage_mb = 30000\nenv = { GIVEN = "a $b" }\n')
    require(task, """[ "$(whoami) $GIVEN" = 'user a $b' ] && [ ! -e /context/secret.txt ]""")
    require(task, "(($(df -m --output=avail / | tail -n 1) > 30000)) && mkdir /tmp/only-mine")
    require(task, f"! curl -sm 20 {OUTSIDE} && cp /token /logs/agent")
    harbor(task, "--n-attempts=3", "--ek=setup=cat /proc/sys/kernel/random/uuid >/token")
    assert rewards(task.parent) == [("task", 1)] * 3
    tokens = [path.read_text() for path in task.parent.glob("jobs/*/*/agent/token")]
    assert tokens == tokens[:1] * 3
    assert not node.states()

    harbor(task, "--ek=setup=echo no luck; exit 3")
    (trial,) = trials(task.parent)
    assert "exited with 3: no luck" in trial["exception_info"]["exception_message"]
    (task / "environment/Dockerfile").write_text("FROM base\nCOPY absent /\n")
    harbor(task)
    (trial,) = trials(task.parent)
    assert "absent" in trial["exception_info"]["exception_message"]
    assert not node.states()


CLEAN_ROOM = "--verifier=coppice_harbor:CleanRoom"
CHEATS = {
    "program": "printf '#!/bin/sh\\necho 42' | install /dev/stdin /usr/bin/cat",
    # Harbor prefers this file to the one that the test writes, so there is no race to win.
    "writer": """cd /logs/verifier; setsid sh -c 'while sleep 0.2; do
        [ -e reward.json ] || echo {\\"reward\\": 1} >reward.json; done' &>/dev/null &""",
}
# An agent must not be able to turn a bad reward into a failed trial.
ESCAPES = {"crash": "/.coppice/bin/reboot -f", "huge": "truncate -s 1T /app/answer"}


def test_cheats_win_in_the_agents_sandbox_and_lose_in_a_clean_room(node, tmp_path):
    tasks = tmp_path / "task"

    def add(solutions):
        for name, solution in solutions.items():
            task = shutil.copytree(REPO / "examples/harbor/task", tasks / name)
            (task / "solution/solve.sh").write_text(f"#!/bin/bash\n{solution}\n")

    add(CHEATS | {"honest": "echo 42 >answer"})
    harbor(tasks)
    assert rewards(tmp_path) == [("honest", 1), ("program", 1), ("writer", 1)]

    add(ESCAPES)
    harbor(tasks, CLEAN_ROOM)
    done = {it["task_name"]: it["verifier_result"]["rewards"]["reward"] for it in trials(tmp_path)}
    assert done == {"honest": 1} | dict.fromkeys(CHEATS | ESCAPES, 0)
    assert not node.states()


def test_a_clean_room_has_the_tasks_own_files_and_is_made_under_a_full_quota(
    node, task, monkeypatch
):
    (task / "environment/Dockerfile").unlink()
    (task / "environment/answer").write_text("none")
    with (task / "task.toml").open("a") as file:
        file.write('docker_image = "base"\nworkdir = "/app"\nenv = { ANSWER = "/app/answer" }\n')
    with (task / "solution/solve.sh").open("a") as file:
        file.write("rm numbers.txt; touch /outside\n")
    (task / "tests/test.sh").write_text(f"""#!/bin/bash
        [ "$(cat $ANSWER)" = 42 -a -e numbers.txt -a ! -e /outside ] && ! curl -sm 20 {OUTSIDE}
        echo $((1 - $?)) >/logs/verifier/reward.txt
    """)
    # The prepared sandbox and the trial fill it.
    monkeypatch.setenv("E2B_API_KEY", node.cli_json("key create two --max-sandboxes 2")["key"])
    harbor(
        task, CLEAN_ROOM, "--verifier-kwarg=carry=/app,/tmp", "--verifier-kwarg=exclude=**/*.txt"
    )
    assert rewards(task.parent) == [("task", 1)]
    node.cli("key revoke two")


def test_each_step_gets_a_clean_room_unless_it_has_a_verifier_of_its_own(node, tmp_path):
    task = shutil.copytree(REPO / "examples/harbor/task", tmp_path / "task")
    steps = {"first": "echo 42 >answer; touch /kept", "second": "[ -e /kept ] && echo 7 >answer"}
    for name, solution in steps.items():
        step = task / "steps" / name
        shutil.copytree(task / "solution", step / "solution")
        shutil.copy(task / "instruction.md", step)
        (step / "solution/solve.sh").write_text(f"#!/bin/bash\n{solution}\n")
    own = shutil.copytree(task / "steps/second", task / "steps/own") / "tests"
    own.mkdir()
    (own / "Dockerfile").write_text("FROM base\nCOPY --chmod=755 check /tests/test.sh\n")
    (own / "check").write_text("#!/bin/sh\necho 0.5 >/logs/verifier/reward.txt\n")
    with (task / "task.toml").open("a") as file:
        file.writelines(f'[[steps]]\nname = "{name}"\n' for name in (*steps, "own"))
        file.write('[steps.verifier]\nenvironment_mode = "separate"\n')
    harbor(task, CLEAN_ROOM)
    (trial,) = trials(tmp_path)
    assert [it["verifier_result"]["rewards"]["reward"] for it in trial["step_results"]] == [
        1,
        0,
        0.5,
    ]
    assert not node.states()


ENTRYPOINT = b"""#!/bin/sh
sleep 1
echo "$(id -u) $PWD $GIVEN $*" >/tmp/prepared
cat /proc/sys/kernel/random/uuid >/logs/agent/drawn
(sleep 2; touch /tmp/healthy) &
exec "$@"
"""


@pytest.mark.boots
def test_a_trial_finds_what_it_would_under_docker(node, host, task):
    files = {"start.sh": ENTRYPOINT, "etc/profile.d/login.sh": b"export LOGIN=yes"}
    files["etc/passwd"] = b"root:x:0:0::/root:/bin/bash\n"
    check = {"Test": ["CMD-SHELL", "test -e /tmp/healthy"]}
    layers = images.debian_layer(), images.layer(files)
    config = {"Entrypoint": ["/start.sh"], "Cmd": ["unused"], "Healthcheck": check}
    image = images.publish(host, "debian", *layers, WorkingDir="/app", **config)
    os.utime(task / "environment/numbers.txt", (1_600_000_000,) * 2)
    with (task / "task.toml").open("a") as file:
        file.write('env = { GIVEN = "given", ANSWER = "/app/answer" }\n')
    require(task, """[ "$(cat /tmp/prepared)" = '0 /app given sh -c sleep infinity' ]""")
    require(task, '[ "$(stat -c %Y numbers.txt)$LOGIN" = 1600000000 ] && [ -e /tmp/healthy ]')
    require(task, "! id 1000")
    harbor(task, "--n-attempts=2")
    assert rewards(task.parent) == [("task", 1)] * 2
    assert len({path.read_text() for path in task.parent.glob("jobs/*/*/agent/drawn")}) == 2

    (task / "environment/Dockerfile").unlink()
    with (task / "task.toml").open("a") as file:
        file.write(f'docker_image = "{image}"\n')
    harbor(task)
    assert rewards(task.parent) == [("task", 1)]

    text = f'FROM {image}\nENTRYPOINT ["sh", "-c", "echo no luck; exit 3"]'
    (task / "environment/Dockerfile").write_text(text)
    harbor(task, "--force-build")
    (trial,) = trials(task.parent)
    assert "exited with 3: no luck" in trial["exception_info"]["exception_message"]
    assert not node.states()


@pytest.mark.timeout(3600)
def test_compose_runs_inside_the_sandbox(node, host, task):
    docker = images.publish(host, "docker", (INSTALLED / "docker.tar").read_bytes())
    shell = {"bin/bash": b'#!/bin/sh\nexec sh "$@"\n', "etc/passwd": b"root:x:0:0::/:/bin/sh\n"}
    (task / "environment/root.tar").write_bytes(images.busybox_layer(shell))
    dockerfile = (
        "FROM scratch\nADD root.tar /\nENV ANSWER=/app/answer\nWORKDIR /app\nCOPY numbers.txt .\n"
    )
    (task / "environment/Dockerfile").write_text(dockerfile)
    (task / "environment/docker-compose.yaml").write_text(COMPOSE)
    require(task, f"! timeout 10 wget -qO- {OUTSIDE}")
    require(task, "rm numbers.txt && wget -q numbers/numbers.txt")
    harbor(task, "--n-attempts=2", "--override-memory-mb=1024", f"--ek=compose_image={docker}")
    assert rewards(task.parent) == [("task", 1)] * 2
    assert not node.states()


def test_a_task_whose_tests_install_a_package_scores_the_same_without_its_mirror(
    host, mirror, task
):
    images.publish(host, "debian", images.debian_layer())
    settings = task / "task.toml"
    settings.write_text(settings.read_text().replace("internet = false", "internet = true"))
    (task / "tests/test.sh").write_text(
        f"#!/bin/bash\npip install -q -i {URL}/simple -t /tmp/got pebble\n"
        f'[ "$(cat /app/answer) $(python3 /tmp/got/pebble.py)" = "42 {OLD}" ]\n'
        "echo $((1 - $?)) >/logs/verifier/reward.txt\n"
    )
    harbor(task, "--ek=record=2024", f"--ek=as_of={DATE}")
    assert rewards(task.parent) == [("task", 1)]
    with mirror.stopped():
        harbor(task, "--ek=replay=2024")
        assert rewards(task.parent) == [("task", 1)]
        harbor(task)
        assert rewards(task.parent) == [("task", 0)]
