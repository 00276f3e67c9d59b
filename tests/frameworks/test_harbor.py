"""The Harbor environment in integrations/harbor. test_examples.py has its plainest run."""

import os
import shutil
from pathlib import Path

import pytest

from lab import images
from lab.host import OUTSIDE
from lab.programs import HARBOR, INSTALLED, rewards, run, trials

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
