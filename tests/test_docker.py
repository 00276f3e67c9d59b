"""Docker's own clients against `coppice docker`: containers, execs and files."""

import copy
import io
import json
import socket
import stat
import tarfile
import time
from pathlib import Path

import httpx
import pytest
from docker import DockerClient
from docker.errors import APIError, ImageNotFound

from lab import images
from lab.census import vmms
from lab.docker import front_end, needs_clients
from lab.guest import connect, fork
from lab.host import OUTSIDE
from lab.util import PATIENCE, until

pytestmark = [needs_clients, pytest.mark.usefixtures("building", "registry")]
ACCOUNTS = b"root:x:0:0::/root:/bin/sh\nagent:x:1001:1002::/home/agent:/bin/sh\n"


@pytest.fixture(scope="module")
def docker(node):
    with front_end(node, "--group tests") as docker:
        yield docker


@pytest.fixture(scope="module")
def image(host, docker):
    layer = images.busybox_layer({"etc/passwd": ACCOUNTS, "www/index.html": b"served"})
    config = {"Env": ["FROM_IMAGE=yes"], "Cmd": ["echo", "by default"], "WorkingDir": "/www"}
    image = images.publish(host, "small", layer, **config)
    assert f"Downloaded newer image for {image}:latest" in docker(f"pull {image}")
    yield image
    docker(f"rmi -f {image}")


@pytest.fixture(scope="module")
def box(docker, image):
    """Shared by the tests, which must leave it running."""
    docker(f"run -d --name box -l team=red -e GIVEN=1 {image} tail -f /dev/null")
    yield "box"
    docker("rm -f box")


@pytest.fixture
def client(docker):
    client = DockerClient(base_url=docker.env["DOCKER_HOST"], timeout=PATIENCE)
    yield client
    client.close()


def test_the_command_gets_a_private_socket_and_gives_its_status(node, docker):
    assert stat.S_IMODE(Path(docker.env["DOCKER_HOST"][7:]).stat().st_mode) == 0o600
    line = "docker -- sh -c 'docker version -f {{.Server.Version}}; exit 7'"
    done = node.try_cli(line, env=docker.env | {"DOCKER_HOST": "unix:///nonexistent"})
    assert (done.status, done.out) == (7, "25.0.0\n")
    assert node.try_cli("docker -- absent", env=docker.env).status == 127


def test_a_run_gives_its_streams_and_status(node, docker, image):
    before = node.states()
    script = "echo $$ $PWD $FROM_IMAGE $(id -u) $(cat); echo bad >&2; exit 3"
    done = docker.attempt(f"run --rm -i {image} sh -c '{script}'", stdin="input")
    assert (done.status, done.out, done.err) == (3, "1 /www yes 0 input\n", "bad\n")
    assert docker(f"run --rm -t --entrypoint tty {image}").startswith("/dev/pts/")
    done = docker.attempt(f"run --rm {image} absent")
    assert (done.status, "absent" in done.err) == (127, True)
    until("their removal", lambda: node.states() == before)


def test_execs(docker, box):
    assert docker("exec box sh -c 'echo $(id -u) $PWD $GIVEN $HOME'") == "0 /www 1 /root"
    line = "exec -u agent -w /tmp -e A='b c' box sh -c 'echo $(id -u):$(id -g) $PWD $A'"
    assert docker(line) == "1001:1002 /tmp b c"
    assert docker("exec -i box wc -c", "x" * 3_000_000) == "3000000"
    assert docker("exec -t box tty").startswith("/dev/pts/")
    statuses = ["sh -c 'exit 9'", "sh -c 'kill -9 $$'", "absent", "/www"]
    assert [docker.attempt(f"exec box {it}").status for it in statuses] == [9, 137, 127, 126]
    assert "No such container" in docker.refusal("exec other true")


def test_docker_py_ends_an_exec_by_its_pid(client, box):
    container = client.containers.get(box)
    assert container.exec_run("sh -c 'echo a; echo b >&2'", demux=True) == (0, (b"a\n", b"b\n"))
    made = client.api.exec_create(box, "sh -c 'echo begun; exec sleep 1000'")["Id"]
    output = client.api.exec_start(made, stream=True)
    assert next(output) == b"begun\n"
    container.exec_run(f"kill {client.api.exec_inspect(made)['Pid']}", detach=True)
    assert (list(output), client.api.exec_inspect(made)["ExitCode"]) == ([], 143)
    with pytest.raises(ImageNotFound):
        client.images.get("absent")
    with pytest.raises(ImageNotFound):
        client.images.pull(f"{images.REGISTRY}/absent")
    with pytest.raises(APIError) as taken:
        client.containers.create(container.image.id, name=box)
    assert taken.value.status_code == 409


def test_files_go_both_ways(docker, client, box, tmp_path):
    (source := tmp_path / "in").mkdir()
    (source / "a b.sh").write_text("text")
    (source / "a b.sh").chmod(0o750)
    (source / "link").symlink_to("a b.sh")
    docker(f"cp {source} box:/copied")
    docker(f"cp box:/copied/. {tmp_path}/out")
    back = tmp_path / "out/link"
    assert (back.is_symlink(), back.read_text(), back.stat().st_mode & 0o777) == (
        True,
        "text",
        0o750,
    )
    chunks, found = client.containers.get(box).get_archive("/www/index.html")
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as tar:
        assert (tar.getnames(), found["size"]) == (["index.html"], 6)
    assert "Could not find the file /absent" in docker.refusal(f"cp box:/absent {tmp_path}")


def test_lists_and_stats(node, docker, client, box):
    for wanted, names in [("label=team=red", box), ("label=team=blue", ""), ("status=exited", "")]:
        assert docker(f"ps -f {wanted} --format {{{{.Names}}}}") == names
    assert [it.name for it in client.containers.list(filters={"label": ["team"]})] == [box]
    assert docker.inspect(box)["Id"] in node.cli("ls --metadata coppice.docker=tests")
    assert json.loads(docker("ps --format json"))["Names"] == box
    assert docker("stats --no-stream --format {{.PIDs}} box") == "1"


def test_files_and_the_log_outlive_a_stop(node, host, docker, image):
    script = 'trap "echo bye; exit 5" TERM; echo x >>/starts; wc -l </starts; sleep 1000 & wait'
    began = int(time.time())
    name = docker(f"create --name first {image} sh -c '{script}'")
    assert (docker.inspect(name)["State"]["Status"], vmms(host, name)) == ("created", [])
    docker("start first")
    until("its output", lambda: docker("logs first"))
    docker("pause first")
    assert "is paused" in docker.refusal("exec first true")
    docker("unpause first")
    docker("rename first second")
    assert "is running" in docker.refusal("rm second")
    docker("stop -t 100 second")
    assert docker("wait second") == "5"
    until("its VM to end", lambda: node.states()[name] == "paused")
    assert "is not running" in docker.refusal("exec second true")
    docker("start second")
    until("its output", lambda: docker("logs second").split() == ["1", "bye", "2"])
    docker("kill second")
    assert docker.inspect(name)["State"]["ExitCode"] == 137
    docker("rm second")
    line = f"events --since {began} --until {time.time():.6f} -f container={name}"
    steps = "create start pause unpause rename kill die stop start kill die destroy"
    assert docker(line + " --format {{.Action}}").split() == steps.split()
    assert node.cli_json(f"inspect {name} --json")["sandboxID"] == name


def test_ports_binds_limits_and_health(docker, image, tmp_path):
    (tmp_path / "index.html").write_text("first")
    flags = f"-p 80 -v {tmp_path}:/site:ro -m 64m --init --hostname web --add-host db:10.1.1.1"
    flags += " --health-cmd 'test -e /ready' --health-interval 200ms --health-start-period 1h"
    name = docker(f"run -d {flags} --health-start-interval 200ms {image} httpd -f -h /site")
    url = f"http://{docker(f'port {name} 80')}"
    assert url.startswith("http://127.0.0.1:")
    until("its server", lambda: docker.attempt(f"exec {name} wget -qO- web").out == "first")
    (tmp_path / "index.html").write_text("second")
    assert docker.inspect(name)["State"]["Health"]["Status"] == "starting"
    script = f"touch /ready; ! touch /site/new && grep -cw db /etc/hosts && wget -qO- {OUTSIDE}"
    assert docker(f"exec {name} sh -c '{script}'").startswith("1\n203.")
    assert httpx.get(url, timeout=PATIENCE, trust_env=False).text == "second"
    until("its health", lambda: docker.inspect(name)["State"]["Health"]["Status"] == "healthy")
    assert docker.attempt(f"exec {name} dd if=/dev/zero of=/dev/null bs=99M count=1").status == 137
    taken = f"run --rm -p {url.removeprefix('http://')}:80 {image}"
    assert "already allocated" in docker.refusal(taken)
    docker(f"rm -f {name}")
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("--gpus all", "GPUs"),
        ("--network host", "the host's network"),
        ("-v /tmp:/live", "live bind of the host's /tmp"),
        ("-v one:/a -v one:/b:ro", "at two paths"),
        ("--pid host", "PidMode"),
        ("--device /dev/kvm", "/dev/kvm"),
        ("-p 53:53/udp", "53/udp"),
        ("--platform linux/s390x", "s390x"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(node, docker, image, flags, word):
    before = node.states(), docker("volume ls -q")
    assert word in docker.refusal(f"create {flags} {image}")
    assert (node.states(), docker("volume ls -q")) == before


def test_a_container_is_a_sandbox_that_forks_and_commits(docker, box):
    docker("exec box sh -c 'echo kept >/kept'")
    (child,) = fork(connect(docker.inspect(box)["Id"]), 1)
    assert docker(f"exec {child.sandbox_id} cat /kept /proc/1/comm").split() == ["kept", "tail"]
    # The client asks for sizes with this format.
    assert '"Names":"box"' in docker("ps --format '{{json .}}'")
    assert "RUN is not a valid" in docker.refusal("commit -c 'RUN true' box")
    docker("commit -c 'ENV GIVEN=2' box saved:1")
    assert docker("run --rm saved:1 sh -c 'echo $(cat /kept) $GIVEN'") == "kept 2"
    assert "Untagged: saved:1" in docker("rmi -f saved:1")


def test_names_and_images_belong_to_a_key_and_count_against_its_quota(node, image, box, tmp_path):
    (tmp_path / "root.tar").write_bytes(images.busybox_layer({}))
    (tmp_path / "Dockerfile").write_text("FROM scratch\nADD root.tar /")
    other = copy.copy(node)
    other.key = node.cli_json("key create team --max-sandboxes 1")["key"]
    with front_end(other, "--rm") as theirs:
        assert (theirs("ps -aq"), theirs("images -q")) == ("", "")
        theirs(f"build -t {image} {tmp_path}")
        theirs(f"run -d --name {box} --network none {image} sleep 1000")
        assert theirs(f"exec {box} sh -c 'timeout 3 wget -qO- {OUTSIDE}; :'") == ""
        assert "maximum number" in theirs.refusal(f"run -d {image} sleep 1000")
        theirs(f"rmi -f {image}")
    assert other.states() == {}
    node.cli("key revoke team")


def test_a_keep_alive_hibernates_and_outlives_its_client_and_its_server(node, host, docker, image):
    with front_end(node) as doomed:
        name = doomed(f"run -d {image} sleep infinity")
        doomed.front.kill()
    notice = node.try_cli("docker -- true", env=docker.env).err
    http = httpx.Client(transport=httpx.HTTPTransport(uds=docker.env["DOCKER_HOST"][7:]))
    with http, http.stream("POST", f"http://docker/containers/{name}/wait", timeout=None) as waiter:
        with node.configured("--hibernate always --hibernate-after 1"):
            until("it to hibernate", lambda: not vmms(host, name))
            assert docker(f"exec {name} cat /proc/1/comm") == "sleep"
        assert docker.inspect(name)["State"]["Running"]
        node.cli(notice.split("`")[1].removeprefix("coppice "))
        assert json.loads(waiter.read()) == {"StatusCode": 137}
    assert name not in node.states()


def test_a_volume_has_one_writer_or_only_readers(node, docker, image):
    reader = docker(f"run -d -v shared:/v:ro {image} ls /v")
    docker(f"wait {reader}")
    writer = docker(f"run -d -v shared:/v {image} sleep infinity")
    docker(f"exec {writer} touch /v/written")
    assert docker(f"logs {reader}") == ""
    assert "has the volume `shared`" in docker.refusal(f"start -a {reader}")
    assert "has the volume `shared`" in docker.refusal(f"run --rm -v shared:/v {image}")
    snapshot = connect(writer).create_snapshot().snapshot_id
    docker(f"stop {writer}")
    assert docker(f"start -a {reader}") == "written"
    back = {"snapshotID": snapshot}
    assert "cannot go back" in node.error(409, "POST", f"/sandboxes/{writer}/rollback", back)
    assert reader not in docker("container prune -f --filter until=1h")
    assert {reader, writer} < set(docker("container prune -f --filter until=0s").split())
    docker("volume rm shared")


def test_an_attach_sees_a_start_by_another_front_end(node, docker, client, image):
    container = client.containers.create(image, ["sh", "-c", "echo x >>/n; wc -l </n"])
    assert docker(f"start -a {container.id}") == "1"
    output = container.attach(stream=True)
    with front_end(node) as other:
        other(f"start {container.id}")
    assert b"".join(output) == b"2\n"


def test_a_burst_of_results_comes_before_the_marker_that_follows_it(client, box):
    """SWE-bench grades only the stdout that comes before a line on stderr."""
    script = "i=0; while [ $((i += 1)) -le 300 ]; do echo $i; done; echo end >&2"
    for _ in range(10):
        _, output = client.containers.get(box).exec_run(["sh", "-c", script])
        assert output.split()[-2:] == [b"300", b"end"]


def test_files_go_in_before_the_start_and_a_wait_sees_the_first_exit(client, image):
    policy = {"Name": "always"}
    container = client.containers.create(
        image, "sh -c 'sleep 1; . ./script'", working_dir="/new", restart_policy=policy
    )
    container.put_archive("/new", images.layer({"script": b"exit 4"}))
    container.start()
    assert container.wait() == {"StatusCode": 4}


def test_a_client_detaches_from_a_terminal(client, box):
    made = client.api.exec_create(box, "cat", stdin=True, tty=True, detach_keys="ctrl-x")["Id"]
    with client.api.exec_start(made, tty=True, socket=True) as stream:
        stream._sock.sendall(b"\x18")
        assert stream.read() == b""
    assert client.api.exec_inspect(made)["Running"]
