"""Template.build, as the SDK sends it."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import BuildException, Template, wait_for_port

from lab import images, outside
from lab.census import matching
from lab.guest import create, proxied, sh
from lab.util import until

pytestmark = pytest.mark.usefixtures("building")
SIZE = {"cpu_count": 1, "memory_mb": 256}


def build(template, name, **options):
    """Returns the lines of the log."""
    lines = []
    Template.build(
        template, name, on_build_logs=lambda entry: lines.append(entry.message), **SIZE, **options
    )
    return lines


def test_every_kind_of_step(node, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("served")
    for name in ("src/a/m.py", "src/b/m.py", "one.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool")
    template = (
        Template(file_context_path=tmp_path)
        .from_template("base")
        .set_envs({"PATH": "/opt/bin:$PATH", "TOKEN": "$(no) 'as is'"})
        .copy("tool", "/opt/bin/", user="root", mode=0o755)
        .set_workdir("/app")
        .copy("site", "www")
        .copy("src/**/*.py", "/tree")
        .copy("*.txt", "/data")
        .run_cmd(f'curl -sS http://{outside.NAME}/ >fetched; echo "$TOKEN" >step; sleep 600 & tool')
        .run_cmd("id -un >/who", user="root")
        .set_user("bob")
        .set_start_cmd(
            'echo "$TOKEN" >~/start; /.coppice/bin/httpd -f -p 8080 -h www', wait_for_port(8080)
        )
    )
    log = build(template, "steps:v1", tags=["also"])
    assert "tool" in log
    assert "Set for the build only, and not for a sandbox's commands: TOKEN" in log
    sandbox = create("steps:also")
    assert proxied(node, sandbox.sandbox_id, "/").text == "served"
    facts = """
        echo $(id -un) $PWD $(tool) "[$TOKEN]" $(cat step ~/start /who fetched)
        stat -c %U . www/* /opt/bin/tool /tree/a /tree/b/m.py /data/one.txt ~; pgrep -c sleep || :
    """
    expected = f"""
        bob /app tool [] $(no) 'as is' $(no) 'as is' root {node.host.address}
        user user root user user user bob 0
    """
    assert sh(sandbox, facts).split() == expected.split()
    assert "as is" not in repr(
        [log, sandbox.commands.list(), node.api("GET", "/v2/templates/steps:v1")]
    )

    # It boots with the same start command, in another size.
    Template.build(Template().from_template("steps:v1"), "derived", cpu_count=1, memory_mb=320)
    assert sh(create("derived"), 'echo "[$TOKEN]"; cat ~/start') == "[]\n$(no) 'as is'"


@pytest.mark.boots
def test_only_changed_steps_run_and_unused_ones_expire(node):
    before = node.layers()

    def ending_in(last):
        template = Template().from_template("base")
        for command in ("echo $RANDOM$RANDOM >>n", "echo $RANDOM$RANDOM >>n", last):
            template.run_cmd(command)
        return template.set_start_cmd("true", "true")

    def numbers(last):
        cached = build(ending_in(last), "cached").count("CACHED")
        return cached, sh(create("cached"), "cat n").split()

    _, first = numbers("echo a >>n")
    (replaced,) = Template.get_tags("cached")
    assert numbers("echo b >>n") == (2, [*first[:2], "b"])
    assert sh(create(f"cached:{replaced.build_id}"), "cat n").split() == first
    # Its failure shows the numbers, and saves the template's boot.
    with pytest.raises(BuildException, match=r"exit status 1\n\d+\n\d+") as forced:
        build(ending_in("cat n; false"), "cached", skip_cache=True)
    assert not set(first[:2]) & set(str(forced.value).splitlines())
    node.forget_builds()
    until("the steps to be freed", lambda: not node.layers_since(before))


@pytest.mark.boots
@pytest.mark.slow
def test_a_private_busybox_image_gets_the_tools_and_keeps_its_own(host):
    own = images.busybox_layer({"usr/local/bin/pgrep": b"#!/bin/sh\necho own"})
    env = ["FROM_IMAGE=yes", "PATH=/usr/local/bin:/bin"]
    with images.registry(host, port=5001):
        image = images.publish(host, "bare", own, port=5001, Env=env)
        with pytest.raises(BuildException, match="needs credentials"):
            build(Template().from_image(image), "bare")
        template = Template().from_image(image, images.USERNAME, images.PASSWORD)
        template = template.set_envs({"FROM_IMAGE": "hidden"}).run_cmd("sudo touch /made")
        build(template, "bare", min_free_disk_mb=30_000)
    script = f"""
        git init -q repo
        git -C repo -c user.name=a -c user.email=a@a.test commit -q --allow-empty -m one
        git clone -q repo copy; git -C copy log --format=%s
        curl -sSk https://{outside.NAME}/; echo
        git ls-remote https://{outside.NAME}/x 2>&1 | grep -o certificate | head -n 1
        sudo -E -u root id -u; ss -Htln | grep -o :49983; pgrep; ls /made; echo $FROM_IMAGE $USER
        grep -q BEGIN /etc/ssl/certs/ca-certificates.crt
        df -m / | awk 'END {{ print ($4 > 30000) }}'
    """
    expected = f"one {host.address} certificate 0 :49983 own /made yes user 1"
    assert sh(create("bare"), "set -e\n" + script).split() == expected.split()


@pytest.mark.long("it pushes and converts the whole of Debian")
@pytest.mark.usefixtures("registry")
def test_a_debian_image_keeps_its_user_and_its_tools(host):
    image = images.publish(host, "debian", images.debian_layer(), User="root")
    build(Template().from_image(image), "debian")
    assert sh(create("debian"), "id -un; command -v curl git sudo").split() == [
        "root",
        "/usr/bin/curl",
        "/usr/bin/git",
        "/usr/bin/sudo",
    ]


@pytest.mark.boots
def test_failures_name_their_step_and_leave_no_template(node, host):
    def base():
        return Template().from_template("base")

    for template, cause in (
        (
            base().run_cmd("true").run_cmd("echo the reason >&2; exit 3"),
            "step 2.*exit status 3\nthe reason",
        ),
        (base().run_cmd("id", user="nobody1"), "unauthenticated: invalid username: 'nobody1'"),
        (base().set_start_cmd("exit 4", "false"), "start command failed: exit status 4"),
        (Template().from_template("absent"), "absent"),
        (Template().from_image("127.0.0.1:1/absent"), "127.0.0.1:1"),
    ):
        with pytest.raises(BuildException, match=cause):
            build(template, "failing")
    assert not Template.exists("failing")
    assert not matching(host, "build-")


@pytest.mark.boots
@pytest.mark.slow
def test_many_builds_queue_and_none_is_offered_early(node, scale):
    names = [f"many-{n}" for n in range(scale(3, 20))]

    def start(name):
        # Only their start commands differ, so a build that had to queue boots once and not twice.
        template = Template().from_template("base").run_cmd("echo common >n")
        template = template.set_start_cmd(f"echo {name} >>n", f"grep -q {name} n")
        return Template.build_in_background(template, f"{name}:t", **SIZE)

    with ThreadPoolExecutor(len(names)) as pool:
        builds = list(pool.map(start, names))
    for info, name in zip(builds, names, strict=True):
        while (
            is_offered := Template.exists(name),
            status := Template.get_build_status(info).status.value,
        )[1] == "building":
            time.sleep(0.5)
            assert not is_offered or Template.get_build_status(info).status.value == "ready"
        assert status == "ready"
        sandbox = create(f"{name}:{info.build_id}")
        assert sh(sandbox, "cat n").split() == ["common", name]
        sandbox.kill()

    name, build_id = names[0], builds[0].build_id
    assert Template.assign_tags(f"{name}:t", ["a", f"{name}:b"]).tags == ["a", "b"]
    Template.remove_tags(name, "t")
    assert {(tag.tag, tag.build_id) for tag in Template.get_tags(name)} == {
        ("a", build_id),
        ("b", build_id),
    }
    assert [sorted(entry["tags"]) for entry in node.listing(f"/templates/{name}/builds")] == [
        ["a", "b"]
    ]
    assert "does not exist" in node.error(404, "POST", "/v2/sandboxes", {"templateID": f"{name}:t"})
    node.restart()
    assert Template.get_build_status(builds[0]).status.value == "ready"

    build(Template().from_template("base"), f"{name}:later")
    Template.assign_tags(f"{name}:later", ["a", "b"])
    assert sh(create(f"{name}:{build_id}"), "cat n").split() == ["common", name]


def test_limits_are_refused_at_once(node):
    assert "128" in node.error(400, "POST", "/v3/templates", {"name": "n" * 129})
    reserved = node.api("POST", "/v3/templates", {"name": "limits"}, status=202)
    path = f"/v2/templates/{reserved['templateID']}/builds/{reserved['buildID']}"
    step = {"type": "RUN", "args": ["true"]}
    assert "1000" in node.error(400, "POST", path, {"steps": [step] * 1001})
    assert "step 2" in node.error(400, "POST", path, {"steps": [step, {"type": "ONBUILD"}]})
    assert "larger than" in node.error(413, "POST", "/v3/templates", {"name": "n" * (1 << 20)})
    link = node.api("GET", "/templates/limits/files/abc", status=201)
    assert not link["present"]
    assert node.http.put(link["url"].replace("abc", "abd"), content=b"x").status_code == 404
    path = link["url"].removeprefix(node.url)
    huge = f"PUT {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {33 << 30}\r\n\r\n"
    with socket.create_connection((node.host.address, node.port)) as stream:
        stream.sendall(huge.encode())
        assert stream.recv(12) == b"HTTP/1.1 413"
