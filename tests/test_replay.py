"""Recording a sandbox's network, replaying it, and packages as of a date. The client is curl."""

import hashlib
import json
import os
import random
import re

import pytest

from lab import outside
from lab.guest import connect, create, curl, fork, requests_of, sh
from lab.host import OUTSIDE
from lab.mirror import FILES, HOST, PLAIN_PORT, URL
from lab.packages import DATE, GO_MODULE, NEW, OLD

pytestmark = pytest.mark.usefixtures("mirror")

TOKEN = "a-token-of-the-guests-own"
OPENED = f"http://{outside.PRIVATE[0]}:{PLAIN_PORT}"
BLOB = random.Random(1).randbytes(3_000_001)


def statuses(answers):
    return [status for status, _ in answers]


def test_a_replay_gives_what_was_recorded_and_asks_nobody(node, host, mirror, tmp_path):
    for path in ("blob", "twin"):
        mirror.put(path, BLOB)
    mirror.put("text", "0123456789")
    repository = mirror.add_repository("replayed", {"file": "from git"})
    asked = [
        f"-L '{URL}/app/redirect?to=https://{FILES}/text'",
        f"-H 'Authorization: Bearer {TOKEN}' '{URL}/app/echo?a=1&b=2&api_key={TOKEN}'",
        f"""-d '{{"a": 1, "b": 2}}' {URL}/app/echo""",
        f"-d other {URL}/app/echo",
        f"--compressed {OPENED}/text",
        f"-r 2-3 {URL}/text",
        f"{URL}/absent",
        *(f"-L '{URL}/app/redirect?to=/app/count&signed={it}'" for it in "ab"),
        f"{URL}/app/count",
        f"-z 'Jan 1 2100' http://{HOST}/text",
    ]
    downloads = (
        f"curl -s {URL}/blob {URL}/twin | sha256sum; git clone -q {repository} && cat */file"
    )
    fetched = f"{hashlib.sha256(BLOB * 2).hexdigest()}  -\nfrom git"
    before, recorder = node.layers(), create(metadata={"coppice.record": "web"})
    live = curl(recorder, *asked)
    assert statuses(live) == [200] * 5 + [206, 404, 200, 200, 200, 304]
    later = [body for _, body in curl(recorder, *[f"{URL}/app/count"] * 3, f"{URL}/app/cut")[:3]]
    assert sh(recorder, downloads) == fetched
    assert sum(size > len(BLOB) for size in node.layers_since(before).values()) == 1
    assert recorder.sandbox_id in node.try_cli("recording rm web").err
    assert TOKEN not in str(requests_of(node, recorder))
    recorder.kill()

    file = tmp_path / "web.tar"
    node.cli(f"recording export web {file}")
    assert not re.search(f"{TOKEN}|handed-out".encode(), file.read_bytes())
    listed = node.cli("recording inspect web")
    assert f"{URL}/blob" in listed
    assert "/app/cut" not in listed
    node.cli("recording rm web")
    node.cli("gc")
    assert node.layers().keys() <= before.keys()
    for damaged in (file.read_bytes()[:-2048], file.read_bytes().replace(BLOB[:9], bytes(9)), b"a"):
        (tmp_path / "damaged").write_bytes(damaged)
        assert "not a whole" in node.try_cli(f"recording import moved {tmp_path}/damaged").err
    assert node.listing("/recordings") == []
    node.cli(f"recording import moved {file}")
    assert node.cli("recording inspect moved") == listed

    with mirror.stopped():
        outside.queries.clear()
        sandbox = create(metadata={"coppice.replay": "moved", "coppice.live": outside.NAME})
        assert curl(sandbox, *asked) == live
        expected = {
            f"--http1.1 -A other -H 'X-Id: 2' '{URL}/app/echo?api_key=other&b=2&a=1'": live[1],
            f"""-d '{{"b":2,"a":1}}' {URL}/app/echo""": live[2],
            f"-r -3 http://{HOST}/text": (206, "789"),
            f"{OPENED}/text": (200, "0123456789"),
            f"{URL}/app/count": (200, later[0]),
        }
        assert curl(sandbox, *expected) == list(expected.values())
        assert sh(sandbox, downloads) == fetched
        strangers = [f"-d new {URL}/app/echo", f"{URL}/text", "https://absent.wild.test", OUTSIDE]
        assert statuses(curl(sandbox, *strangers)) == [403] * 4
        refused = [it for it in requests_of(node, sandbox) if it["outcome"] != "replayed"]
        assert [it["reason"] for it in refused] == ["it is not in the recording `moved`"] * 4
        sh(sandbox, f"echo x >/dev/udp/{OUTSIDE}/53; echo x >/dev/tcp/{OUTSIDE}/7")
        assert outside.queries == []
        assert statuses(curl(sandbox, f"-k https://{outside.NAME}")) == [200]

        (child,) = fork(sandbox, 1)
        sandbox.pause()
        node.restart()
        for each in (child, connect(sandbox.sandbox_id)):
            counts = curl(each, *[f"{URL}/app/count"] * 3)
            assert [body for _, body in counts] == [later[1], later[2], later[2]]
    exported = map(json.loads, node.cli("export --metadata coppice.replay=moved").splitlines())
    assert [record["requests"][-1]["outcome"] for record in exported] == ["replayed"] * 2


def test_settings_that_cannot_hold_are_refused(node):
    create(metadata={"coppice.record": "dated", "coppice.as-of": DATE}).kill()
    create(metadata={"coppice.replay": "dated", "coppice.as-of": f"{DATE}T23:59:59Z"}).kill()
    for status, metadata, cause in (
        (400, {"coppice.replay": "absent"}, "no recording `absent`"),
        (400, {"coppice.as-of": "March"}, "2024-03-01"),
        (400, {"coppice.asof": DATE}, "coppice.as-of"),
        (400, {"coppice.rules": '{"a.test": [{"paths": ["/"]}]}'}, "action"),
        (409, {"coppice.record": "dated"}, DATE),
        (409, {"coppice.replay": "dated", "coppice.as-of": "2020-01-01"}, DATE),
    ):
        body = {"templateID": "base", "metadata": metadata}
        assert cause in node.error(status, "POST", "/sandboxes", body)
    key = {"X-API-Key": node.cli_json("key create replay")["key"]}
    assert node.http.get(f"{node.url}/recordings/dated", headers=key).status_code == 404
    node.cli("key revoke replay")


def test_nothing_from_after_the_date_can_be_had(node, mirror):
    wheel = f"packages/pebble-{NEW}-py3-none-any.whl"
    # A file that claims to be old is still refused if its index knows better.
    os.utime(mirror.www / f"npm/pebble/-/pebble-{NEW}.tgz", (1, 1))
    mirror.put("tools/tool-1.0.tar.gz", "unlisted and old", modified=1)
    sandbox = create(metadata={"coppice.as-of": DATE})
    later = [
        f"https://{FILES}/{wheel}",
        f"http://{HOST}/{wheel}?x=1",
        f"-r 0-9 {OPENED}/{wheel}",
        f"-I {URL}/{wheel.replace('.whl', '%2ewhl')}",
        f"--path-as-is {URL}/{wheel}/../../{wheel}",
        f"-H 'Host: other.test' http://{outside.MIRROR}/{wheel}",
        f"{URL}/packages/pebble-{NEW}.tar.gz",
        f"{URL}/npm/pebble/-/pebble-{NEW}.tgz",
        f"{URL}/npm/pebble/{NEW}",
        f"{URL}/cargo/crates/pebble/{NEW}/download",
        f"{URL}/go/{GO_MODULE}/@v/v1.2.0.zip",
        f"{URL}/conda/noarch/pebble-{NEW}-0.tar.bz2",
        f"{URL}/conda/noarch/boulder-{NEW}-0.conda",
        f"https://{FILES}/debian/pool/pebble_{NEW}_all.deb",
        f"https://{FILES}/debian/Packages.gz",
        f"-A 'Debian APT-HTTP/1.3' https://{FILES}/debian/Packages",
        f"{URL}/snapshots/20240301T235959Z/Packages",
        f"{URL}/simple/undated/",
    ]
    answers = curl(sandbox, *later)
    assert statuses(answers) == [403] * 5 + [502] + [403] * 12, answers
    indexes = [
        f"{URL}/simple/pebble/",
        f"-H 'Accept: application/vnd.pypi.simple.v1+json' -z 'Jan 1 2100' {URL}/simple/pebble/",
        f"--compressed -r 0- {URL}/npm/pebble",
        f"{URL}/npm/pebble/latest",
        f"{URL}/cargo/pe/bb/pebble",
        f"{URL}/go/{GO_MODULE}/@v/list",
        *[f"{URL}/go/{GO_MODULE}/@latest"] * 2,
        f"{URL}/conda/noarch/repodata.json",
        f"{URL}/debian/Packages",
        f"--path-as-is {URL}//%64ebian/./Packages",
    ]
    ordinary = {"Release.md": "", "simple/a.md": "a-1.0.zip", "b": '{"meta": {}, "files": []}'}
    for path, text in ordinary.items():
        mirror.put(f"pages/{path}", text)
    answers = curl(sandbox, *(f"{URL}/pages/{it}" for it in ordinary), f"-r 2-5 {URL}/pages/b")
    assert answers == [*((200, text) for text in ordinary.values()), (206, "meta")]
    for status, body in curl(sandbox, *indexes):
        assert (status, OLD in body, NEW in body, "1.2.0" in body) == (200, True, False, False), (
            body
        )

    earlier = [f"-o /dev/null {it.replace(NEW, OLD).replace('1.2.0', OLD)}" for it in later]
    earlier = [earlier[n] for n in (0, 7, 9, 10, 11, 12)] + [f"{URL}/tools/tool-1.0.tar.gz"]
    rollouts, logged = [sandbox, *fork(sandbox, 2)], len(mirror.log())
    script = "curl -sf " + " --next -sf ".join(earlier)
    running = [each.commands.run(script, background=True, timeout=0) for each in rollouts]
    assert [it.wait().stdout for it in running] == ["unlisted and old"] * 3
    files = [line for line in mirror.log()[logged:] if re.search("1\\.0", line)]
    assert len(files) == len(set(files)) == len(earlier), files
    outcomes = [it["outcome"] for each in rollouts for it in requests_of(node, each)[-7:]]
    assert sorted(outcomes) == ["cached"] * 14 + ["live"] * 7


@pytest.mark.long("it boots two VMs for each of two builds")
@pytest.mark.usefixtures("building")
def test_a_build_records_and_replays(node, mirror, tmp_path):
    mirror.put("built", "from the mirror")
    (tmp_path / "Dockerfile").write_text(f"FROM base\nUSER root\nRUN curl -fsS {URL}/built >/got\n")
    node.cli(f"build {tmp_path} --name recorded --metadata coppice.record=build")
    with mirror.stopped():
        node.cli(f"build {tmp_path} --name replayed --metadata coppice.replay=build")
        (tmp_path / "Dockerfile").write_text(f"FROM base\nRUN curl -fsS {URL}/new\n")
        failed = node.try_cli(f"build {tmp_path} --name new --metadata coppice.replay=build")
        assert "not in the recording `build`" in failed.err
    built, base = create("replayed"), create()
    assert sh(built, "cat /got") == "from the mirror"
    trusted = "cksum /etc/ssl/certs/ca-certificates.crt; ls /usr/local/share/ca-certificates"
    assert sh(built, trusted) == sh(base, trusted)


@pytest.mark.long("it boots a template in two sizes")
def test_a_start_command_replays_in_another_size_too(node, mirror, tmp_path):
    mirror.put("started", "then")
    (tmp_path / "Dockerfile").write_text(f"FROM base\nCMD curl -fsS {URL}/started >/tmp/got\n")
    node.cli(f"build {tmp_path} --name recorded --metadata coppice.record=start")
    mirror.put("started", "now")
    node.cli(f"build {tmp_path} --name replayed --metadata coppice.replay=start")
    sandbox = connect(node.cli("start -q replayed --memory 384").strip())
    assert sh(sandbox, "cat /tmp/got") == "then"
