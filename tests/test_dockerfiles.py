"""`coppice build`, and the code interpreter's template."""

import base64
import bz2
import hashlib
import io
import json
import lzma
import struct
import tarfile

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox as Interpreter

from lab import images, outside
from lab.guest import create, proxied, sh
from lab.host import OUTSIDE
from lab.util import PATIENCE, REPO, call, program

pytestmark = pytest.mark.usefixtures("building")
SMALL = "--cpus 1 --memory 256"

DOCKERFILE = r"""ARG BASE
FROM ${BASE} AS maker
ARG WORD=default
WORKDIR /out
RUN --mount=type=secret,id=key --mount=type=secret,id=key,env=KEY \
    # A comment inside.
    --mount=type=bind,source=src/a.txt,target=/in \
    echo "$WORD $(stat -c %a:%s /run/secrets/key) ${#KEY} $(cat /in)" >made && ln -s made link
RUN touch .hidden
RUN cat <<EOF >first && cat <<'END' >second
$WORD
EOF
$WORD
END
FROM scratch AS unused
COPY absent /
FROM --platform=linux/$TARGETARCH $BASE AS parent
ARG INHERITED=1000
FROM parent
RUN echo app:x:$INHERITED:0::/:/bin/sh >>/etc/passwd && mkdir /run/app && touch /run/app/pid
ENV A="one two" PATH=/tools:$PATH
SHELL ["/bin/bash", "-c"]
WORKDIR /app
COPY . .
COPY --from=maker --chown=7:8 /out/ /from/
COPY --from=0 /out/link /followed
COPY --from=0 /out/* /globbed/
COPY --chmod=755 <<EOF /tools/hello
#!/bin/sh
echo $A \$0
EOF
ADD pack.tar.gz /unpacked
ADD --checksum=CHECKSUM URL /downloaded
RUN <<EOF
#!/bin/sh
echo script >/script
EOF
RUN --mount=type=cache,target=/root/.cache touch /root/.cache/x && [[ -n $BASH ]]
LABEL a=b
HEALTHCHECK --interval=5s CMD test -e /tmp/ready
CMD sleep 1; httpd -p 8080 -h /app/src; id -un >/tmp/ready
"""


@pytest.mark.boots
@pytest.mark.usefixtures("registry")
def test_a_real_dockerfile_as_any_editor_saves_it(node, host, tmp_path):
    context = tmp_path / "context"
    (context / "src").mkdir(parents=True)
    for name in ("src/a.txt", "src/b.log", "keep.log"):
        (context / name).write_text(name)
    call("tar", "czf", "pack.tar.gz", "src", cwd=context)
    (context / ".dockerignore").write_bytes(
        b"\xef\xbb\xbf**/*.log\r\n!keep.log\r\n.dockerignore\r\n"
    )
    (tmp_path / "key").write_text("hunter2!")
    outside.files["/file"] = b"from-url"
    text = DOCKERFILE.replace("URL", f"http://{OUTSIDE}/file")
    text = text.replace("CHECKSUM", "sha256:" + hashlib.sha256(b"from-url").hexdigest())
    base = images.publish(host, "busybox", images.busybox_layer({}))

    def build(text):
        (tmp_path / "Dockerfile").write_bytes(text.encode())
        arguments = (
            f"--build-arg BASE={base} --build-arg WORD=given --secret id=key,src={tmp_path}/key"
        )
        done = node.try_cli(
            f"build {context} -f {tmp_path}/Dockerfile --name real {arguments} {SMALL}"
        )
        assert done.status == 0, done.err
        assert json.loads(done.out)["names"] == ["real"]
        return done.err.count("CACHED")

    assert build(text) == 0
    sandbox = create("real")
    assert proxied(node, sandbox.sandbox_id, "/a.txt").text == "src/a.txt"
    facts = {
        "echo $(id -un) $PWD $WORD; hello": "user /app one two /tools/hello",
        "cat /tmp/ready; id -u app; ls /run/*; ls /globbed/.h*": "root 1000 pid /globbed/.hidden",
        "find . -type f | sort": "./keep.log ./pack.tar.gz ./src/a.txt",
        "cat /followed": "given 400:8 8 src/a.txt",
        "cat /from/first /from/second /script": "given $WORD script",
        "stat -c %u:%g /from/made; readlink /from/link; ls /unpacked/src": "7:8 made a.txt b.log",
    }
    for command, expected in facts.items():
        assert sh(sandbox, command).split() == expected.split()
    assert (
        sh(sandbox, "cat /downloaded; ls -A /root; ls -d /.coppice-* 2>/dev/null; :", user="root")
        == "from-url"
    )
    assert (
        host.attempt(f"find {node.data}/layers -size -65536 -type f | xargs grep -l hunter2").out
        == ""
    )

    for word in ("FROM", "RUN", "COPY", "ENV", "WORKDIR"):
        text = text.replace(f"\n{word} ", f"\n{word.lower()} ")
    assert build("\ufeff" + text.replace("\n", "\r\n")) == 15


AS_BUILDKIT = """FROM scratch AS files
ADD --chown=7:8 able /
COPY hosts /etc/hosts
COPY --chmod=u+x,o-r a/b/c /bin/own
FROM BASE AS parent
ONBUILD RUN echo ${V/1/x} >>/log
FROM parent
ARG V=2.2
RUN --network=host echo $V $BY_SHELL >>/log
COPY --from=files / /
COPY --from=BASE /bin/ /bin/
COPY --from=files / /all/
COPY --from=BASE / /image/
COPY --parents --chown=5 a/./b/c /${V//./-}/
COPY --from=files --parents /*/./own /pivot/
ADD second text.xz /added/
ADD --unpack=true URL /fetched
FROM scratch
COPY --from=2 / /
"""


@pytest.mark.boots
@pytest.mark.usefixtures("registry")
@pytest.mark.long("its build has many steps")
def test_a_build_agrees_with_buildkit(node, host, tmp_path):
    # cap_dac_override and cap_fowner, whose bits make a newline.
    capabilities = struct.pack("<5I", 0x02000001, 0x0A, 0, 0, 0).decode()
    able = io.BytesIO()
    with tarfile.open(fileobj=able, mode="w") as tar:
        busybox = program("busybox")
        entry = tar.gettarinfo(busybox.resolve(), "able/cat")
        entry.pax_headers = {"SCHILY.xattr.security.capability": capabilities}
        entry.mtime = 1_600_000_000
        tar.addfile(entry, io.BytesIO(busybox.read_bytes()))
    (tmp_path / "a/b").mkdir(parents=True)
    for name, content in {
        "able": able.getvalue(),
        "second": bz2.compress(images.layer({"bz": b""})),
        "text.xz": lzma.compress(b"no tar"),
        "hosts": b"10.1.2.3 copied\n",
        "a/b/c": b"",
    }.items():
        (tmp_path / name).write_bytes(content)
        (tmp_path / name).chmod(0o644)
    outside.files["/packed"] = lzma.compress(images.layer({"xz": b""}))
    # /bin is a link, as in Debian.
    applets = ["sh", "cat", "ls", "stat", "grep", "env", "readlink"]
    links = {"bin": "usr/bin"} | {f"usr/bin/{name}": "busybox" for name in applets}
    files = {"usr/bin/busybox": busybox.read_bytes(), "etc/passwd": b"root:x:0:0:own:/:/bin/sh\n"}
    base = images.publish(
        host,
        "inherits",
        images.layer(files, links),
        Env=["V=1.1"],
        Shell=["/bin/env", "BY_SHELL=yes", "sh", "-c"],
        OnBuild=["RUN echo first >/log"],
    )
    text = AS_BUILDKIT.replace("BASE", base).replace("URL", f"http://{OUTSIDE}/packed")
    (tmp_path / "Dockerfile").write_text(text)
    node.cli(f"build {tmp_path} --name agrees {SMALL}")
    facts = {
        "cat /log; readlink /bin; readlink /bin/sh": "first x.1 2.2 yes usr/bin busybox",
        "grep -o own /etc/passwd; grep copied /etc/hosts": "own 10.1.2.3 copied",
        "cd /all; ls -A . bin etc": ".: able bin etc bin: own etc: hosts",
        "cd /image; ls -A . etc; ls bin/*sh": ".: bin etc usr etc: passwd bin/sh",
        "stat -c %u:%g:%Y /able/cat; stat -c %a /bin/own": "7:8:1600000000 740",
        "/able/cat /proc/self/status | grep CapEff": "CapEff: 000000000000000a",
        "stat -c %u /2-2/b /2-2/b/c; ls /pivot": "5 5 own",
        "ls /added /fetched": "/added: bz text.xz /fetched: xz",
    }
    sandbox = create("agrees")
    found = {command: " ".join(sh(sandbox, command).split()) for command in facts}
    assert found == facts


@pytest.mark.boots
def test_a_build_that_changes_nothing_keeps_the_booted_template(node, tmp_path):
    def layers_after(text):
        (tmp_path / "Dockerfile").write_text(text)
        node.cli(f"build {tmp_path} --name same {SMALL}")
        return node.layers()

    # A restart ends the spares, whose blank layer could otherwise go between the two builds.
    node.restart()
    assert layers_after("FROM base\nENV A=1") == layers_after("FROM base\nENV A=1")
    layers_after("FROM base\nENV A=2")
    assert sh(create("same"), "echo $A") == "2"


def test_errors_name_their_line(node, tmp_path):
    for text, cause in (
        ("FROM base\n\nONBUILD FROM base", "line 3: FROM cannot follow ONBUILD"),
        ("FROM base\nCOPY absent /", "line 2: absent is not in the build context"),
        (f"FROM base\nADD http://{outside.PRIVATE[0]}/file /", "private address"),
    ):
        (tmp_path / "Dockerfile").write_text(text)
        done = node.try_cli(f"build {tmp_path} --name bad")
        assert (done.status, cause in done.err) == (1, True), done.err
    assert "bad" not in node.templates()


@pytest.mark.boots
@pytest.mark.slow
def test_the_code_interpreter(node):
    """tests/frameworks has the same template with Matplotlib."""
    assert "coppice build" in node.error(
        404, "POST", "/v2/sandboxes", {"templateID": "code-interpreter-v1"}
    )
    node.cli(
        f"build {REPO}/templates/code-interpreter --name code-interpreter-v1 "
        f"--build-arg PACKAGES= {SMALL}"
    )
    sandbox = Interpreter.create(envs={"SHARED": "s"}, timeout=3600, request_timeout=PATIENCE)
    run = sandbox.run_code

    run("import os, random; x = 6")
    done = run(
        "print(os.environ['SHARED'], os.environ['OWN']); os.system('echo e >&2'); x * 7",
        envs={"OWN": "o"},
    )
    assert (done.text, done.logs.stdout, done.logs.stderr) == ("42", ["s o\n"], ["e\n"])
    error = run("def f():\n    return 1 / 0\nf()").error
    assert (error.name, "return 1 / 0" in error.traceback) == ("ZeroDivisionError", True)
    picture = run("class P:\n    def _repr_png_(self): return b'\\x89PNG'\nP()")
    assert base64.b64decode(picture.results[0].png) == b"\x89PNG"
    with pytest.raises(TimeoutException):
        run("while True: pass", timeout=2)
    assert run("x, 'OWN' in os.environ").text == "(6, False)"

    context = sandbox.create_code_context(cwd="/tmp")
    assert run("x", context=context).error.name == "NameError"
    assert run("import os; os._exit(1)", context=context).error.name == "KernelDied"
    assert run("!pwd", context=context).logs.stdout == ["/tmp\n"]
    sandbox.remove_code_context(context)
    assert run("echo $SHARED", language="bash").logs.stdout == ["s\n"]
    other = Interpreter.create(request_timeout=PATIENCE)
    assert other.run_code("import random; random.random()").text != run("random.random()").text
