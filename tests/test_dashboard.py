"""The dashboard, in Chromium. Screenshots go to target/lab/logs."""

import json
import re
import sqlite3
import tarfile
import time
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from e2b import CommandExitException, TimeoutException
from playwright.sync_api import expect

from lab import outside
from lab.browser import button, chromium, dashboard, link, row, shell, sign_in, visit
from lab.guest import connect, create, curl, fork, sh
from lab.util import LOGS, until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
KEPT = {"coppice.turns": "on", "coppice.output": "on"}
PHONE = {"width": 390, "height": 800}
PASTE = """(input, text) => {
    const clipboardData = new DataTransfer();
    clipboardData.setData("text/plain", text);
    input.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, node):
    with dashboard(browser, node.url) as page:
        yield page


@pytest.fixture
def photo(page, host):
    """Also checks that nothing sticks out of the window."""

    def take(name):
        page.screenshot(path=LOGS / f"{host.engine}-dashboard-{name}.png")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name

    return take


def await_refreshes(page):
    """Returns once a whole refresh has come and gone."""
    for _ in range(2):
        with page.expect_response("**/overview"):
            pass


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return download.value.path()


def test_a_key_sees_its_own_and_text_stays_text(node, page):
    theirs = create()
    key = node.cli_json("key create viewer")["key"]
    own = create(api_key=key, metadata={MARKUP: MARKUP, "run": f'{MARKUP} "%41&+'} | KEPT)
    sh(own, f"echo '{MARKUP}'")
    sign_in(page, "e2b_wrong")
    expect(page.get_by_role("alert")).to_contain_text("key")
    expect(page.locator("main")).to_be_hidden()

    sign_in(page, key)
    page.locator("#runs").get_by_role("link", name=MARKUP).click()
    expect(page.locator("#count")).to_have_text("1 episode")
    page.get_by_label("Filter").fill(theirs.sandbox_id)
    expect(page.locator("#count")).to_contain_text("No record")
    link(page, "Live").click()
    expect(page.locator("#count")).to_have_text("1 in all")
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()

    # The node's own key sees every key's, and can kill them even once that key is revoked.
    sign_in(page, node.key, "episodes")
    page.get_by_label("Whose records").select_option("viewer")
    expect(page.locator("#rows a")).to_have_text([re.compile(own.sandbox_id)])
    link(page, "Live").click()
    expect(row(page, theirs.sandbox_id)).to_be_visible()
    node.cli("key revoke viewer")
    row(page, own.sandbox_id).click()
    for place in ("#rows", "#facts", "#commands code", "#commands pre"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("main img, section b", has_text="bold")).to_have_count(0)
    button(page, "Kill").click()
    expect(page.locator("#facts")).to_contain_text("killed after")
    assert not own.is_running()


def test_a_failed_episode_is_explained_and_tried_again(node, page, photo):
    source = create(metadata={"run": "ui7", "task": "fix-parser"} | KEPT)
    good, crashed, bad = fork(source, 3)
    other = create(metadata={"run": "ui70"})
    sh(bad, "echo 'def parse(text): return int(text)' >parser.py")
    sh(bad, "sed -i 's/int(/len(/' parser.py && touch 'notes 1.txt'")
    with pytest.raises(CommandExitException):
        sh(bad, "grep -c 'int(' parser.py")
    # This waits for the last turn's capture, which could use up the next command's time.
    node.cli(f"turns {bad.sandbox_id}")
    with suppress(TimeoutException):
        sh(bad, "sleep 600", timeout=4)
    crashed.commands.run("sleep 1; /.coppice/bin/reboot -f", user="root", background=True)
    until("the crash", lambda: crashed.sandbox_id not in node.states())
    for sandbox, reward in [(good, 1), (bad, 0)]:
        node.cli(f"reward {sandbox.sandbox_id} {reward}")
        sandbox.kill()

    sign_in(page, node.key)
    run = page.locator(".run", has=link(page, "run=ui7"))
    expect(run).to_contain_text(re.compile("4 episodes.*2 killed.*1 lost.*mean reward 0.5"))
    photo("runs")
    run.get_by_role("link", name="1 guest fault").click()
    expect(page.locator("#count")).to_have_text("1 episode")
    row(page, crashed.sandbox_id).click()
    record = node.api("GET", f"/sandboxes/{crashed.sandbox_id}/record")
    verdict = f"The guest's fault: {record['faultEvidence']}"
    expect(page.locator("#findings")).to_contain_text(verdict)
    # The address alone gives the same view.
    page.reload()
    expect(page.locator("#findings")).to_contain_text(verdict)
    expect(page.get_by_label("Filter")).to_have_value("run=ui7")
    expect(page.get_by_label("Fault")).to_have_value("guest")
    page.get_by_label("Fault").select_option("")
    expect(page.locator("#count")).to_have_text("4 episodes")
    expect(row(page, other.sandbox_id)).to_have_count(0)

    row(page, bad.sandbox_id, within="#family").click()
    expect(page.locator("#findings")).to_contain_text("1 command timed out")
    page.locator(".command", has_text="grep").get_by_text("Output").click()
    expect(page.locator("details[open] pre")).to_have_text("0")
    button(page, "Changes of turn 2").click()
    changed = ["added/home/user/notes 1.txt", "modified/home/user/parser.py"]
    expect(page.locator("#paths tr:has(td)")).to_have_text(changed)
    photo("changes")
    with tarfile.open(downloaded(page, "Download as tar")) as tar:
        assert b"len(text)" in tar.extractfile("home/user/parser.py").read()
    page.keyboard.press("Escape")
    expect(button(page, "Changes of turn 2")).to_be_focused()
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    await_refreshes(page)
    assert not [url for url in asked if "/changes" in url]
    expect(page.locator("details[open]")).to_have_count(1)
    photo("episode")
    page.set_viewport_size(PHONE)
    photo("episode-phone")

    button(page, "Fork at turn 1").click()
    terminal = shell(page)
    page.keyboard.type("cat parser.py\n")
    expect(terminal).to_contain_text("return int(text)")
    expect(page.locator("#facts")).to_contain_text(f"{bad.sandbox_id}at turn 1")
    photo("terminal-phone")
    page.keyboard.type("touch later; echo made$((6 * 7))\n")
    expect(terminal).to_contain_text("made42")
    button(page, "All changes").click()
    expect(page.locator("#paths")).to_contain_text("added/home/user/later")
    photo("changes-phone")
    page.keyboard.press("Escape")
    button(page, "Close").click()
    expect(page.locator("#count")).to_have_text("5 episodes")
    photo("list-phone")
    page.get_by_label("Filter").fill(good.sandbox_id)
    expect(page.locator("#rows a")).to_have_text([re.compile(f"{good.sandbox_id}killed1")])
    link(page, "Runs").click()
    expect(run).to_contain_text("5 episodes")
    photo("runs-phone")
    for sandbox in (source, good, crashed, bad):
        node.cli(f"turns {sandbox.sandbox_id} --rm")


def test_requests_are_listed_with_what_became_of_them(node, page):
    rules = json.dumps({outside.NAME: [{"action": "deny", "paths": ["/fix*"]}]})
    sandbox = create(metadata={"coppice.rules": rules})
    curl(sandbox, f"'http://{outside.NAME}/?a&amp;b'", f"http://{outside.NAME}/fix")
    sign_in(page, node.key)
    visit(page, f"episodes?id={sandbox.sandbox_id}")
    listed = page.locator("#requests .request")
    expect(listed).to_contain_text(
        [f"GET http://{outside.NAME}/?a&amp;blive200", "refused: rule 1"]
    )
    expect(page.locator("#findings")).to_contain_text("1 request refused")


def test_an_operator_acts_with_the_keyboard(node, page, photo):
    source = create(metadata={"step": "7"}, timeout=3600)
    child, other = *fork(source, 1), create(metadata={"step": "70"})
    sign_in(page, node.key, "live")
    expect(page.locator("#nodes")).to_contain_text(re.compile(r"Allocated3.0 GiB.*Used"))
    page.get_by_label("Filter").press_sequentially("step=7")
    expect(page.locator("#count")).to_have_text("2 of 3")
    for key in ("Tab", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    focused = page.locator(":focus")
    expect(focused).to_contain_text(f"└ {child.sandbox_id}")
    # A new row comes in above the one that has the focus.
    create(metadata={"step": "7"})
    expect(page.locator("#count")).to_have_text("3 of 4")
    for key in ("ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(focused).to_have_text(source.sandbox_id)
    expect(button(page, "Pause")).to_be_visible()
    page.keyboard.press("Tab")
    for state, offer in [("paused", "Resume"), ("running", "Pause")]:
        page.keyboard.press("Enter")
        expect(row(page, source.sandbox_id)).to_contain_text(state)
        expect(focused).to_have_text(offer)
    assert source.get_info().end_at - datetime.now(UTC) > timedelta(minutes=30)
    photo("live")
    page.keyboard.press("Escape")
    expect(row(page, source.sandbox_id)).to_be_focused()

    visit(page, "episodes?q=step%3D70")
    for name, state in [("Pause all", "paused"), ("Resume all", "running")]:
        button(page, name).click()
        expect(row(page, other.sandbox_id)).to_contain_text(state)
        assert node.states()[source.sandbox_id] == "running"

    link(page, "Latency").click()
    expect(page.locator("#stages")).to_contain_text(re.compile(r"envd.*fork", re.DOTALL))
    page.set_viewport_size(PHONE)
    photo("latency-phone")


@pytest.mark.slow
def test_the_terminal_resizes_and_takes_a_paste(node, page):
    source = create()
    sign_in(page, node.key, f"live?id={source.sandbox_id}")
    button(page, "Fork").click()
    terminal = shell(page)
    sandbox = connect(page.locator("#chosen").inner_text())
    assert sandbox.sandbox_id != source.sandbox_id

    def columns(name):
        page.keyboard.type(f"clear; stty size >{name}; echo {name}$((6 * 7))\n")
        expect(terminal).to_contain_text(f"{name}42")
        return int(sandbox.files.read(name).split()[1])

    narrow, width = columns("narrow"), terminal.bounding_box()["width"]
    page.set_viewport_size({"width": 2000, "height": 860})
    until("the resize", lambda: terminal.bounding_box()["width"] > width)
    assert columns("wide") > narrow

    text = "".join(f"{number}\tcafé 木 🌳 'a  b' {'x' * 100}\n" for number in range(200))
    page.keyboard.type("clear; : >pasted; echo ready$((6 * 7)); cat >pasted\n")
    expect(terminal).to_contain_text("ready42")
    page.get_by_label("Terminal input").evaluate(PASTE, text)
    page.keyboard.press("Control+d")
    until("the file", lambda: sandbox.files.read("pasted") == text)

    page.keyboard.type(r"clear; printf '\e[38;2;1;2;3mtrue%s\e[31mred%s\e[m\n' 1 2" + "\n")
    expect(terminal.get_by_text("true1")).to_have_css("color", "rgb(1, 2, 3)")
    expect(terminal.get_by_text("red2")).to_have_css("color", "rgb(204, 0, 0)")
    page.keyboard.type(f"echo '{MARKUP}'; exit\n")
    expect(terminal).to_contain_text("the shell has ended")
    expect(terminal.locator("img, b")).to_have_count(0)
    page.keyboard.press("Shift+Tab")
    expect(page.locator("#terminal :focus")).to_have_count(0)


def test_the_page_says_when_its_data_is_old(node, host, page):
    sandbox = create()
    node.cli(f"exec {sandbox.sandbox_id} -- echo 'a b' c")
    sign_in(page, node.key, f"episodes?id={sandbox.sandbox_id}")
    expect(page.locator("#commands code")).to_have_text("echo 'a b' c")
    notice = page.get_by_role("status")
    with node.stopped():
        expect(notice).to_contain_text(re.compile("This data is old.*does not answer"))
        expect(row(page, sandbox.sandbox_id)).to_be_visible()
    expect(notice).to_be_hidden()
    host.run(f"kill -STOP {node.pid}")
    try:
        expect(notice).to_contain_text("This data is")
    finally:
        host.run(f"kill -CONT {node.pid}")
    expect(notice).to_be_hidden()


@pytest.mark.usefixtures("building")
def test_a_build_log(node, page, photo, tmp_path):
    # The node refuses that address before it boots anything.
    text = f"FROM base\nENV A='{MARKUP}'\nADD http://{outside.PRIVATE[0]}/file /\n"
    (tmp_path / "Dockerfile").write_text(text)
    assert node.try_cli(f"build {tmp_path} --name watched").status
    sign_in(page, node.key, "builds")
    page.get_by_role("link", name="watched").click()
    expect(page.locator("#build-log")).to_contain_text(f"ENV A='{MARKUP}'")
    expect(page.locator("#build-list tr", has_text="watched")).to_contain_text("error")
    photo("builds")


@pytest.fixture
def edit_catalog(node, host):
    """Takes pairs of a statement and its rows. What has an ID like `copy0…` is removed later."""
    if host.engine != "qemu":
        pytest.skip("the test host's catalog is out of reach")

    def edit(*statements):
        with node.stopped(), closing(sqlite3.connect(f"{node.data}/catalog.db")) as catalog:
            for statement, rows in statements:
                catalog.executemany(statement, rows)
            catalog.commit()

    yield edit
    edit(
        *((f"DELETE FROM {it} WHERE id LIKE ?", [("copy0%",)]) for it in ("sandboxes", "histories"))
    )


def copy_id(number):
    return f"copy{number:016}"


def history(number, started):
    """A row of `histories`. Of each run of 1,000, ten were lost and ten timed out."""
    reason, fault = {0: ("lost", "machine"), 1: ("expired", None)}.get(
        number % 100, ("killed", None)
    )
    start, end = (started + timedelta(seconds=number / 100 + life) for life in (0, 60))
    summary = {
        "sandboxID": copy_id(number),
        "templateID": "base",
        "metadata": {"job_id": str(number // 1000), "trial": f"t{number}"},
        "startedAt": start.isoformat(),
        "endedAt": end.isoformat(),
        "endReason": reason,
        "fault": fault,
        "faultEvidence": fault and "its VMM was killed",
    }
    times = [round(it.timestamp() * 1e6) for it in (start, end)]
    return (copy_id(number), *times, json.dumps(summary), reason, fault)


def test_ten_thousand_records_and_a_thousand_commands(node, page, photo, edit_catalog):
    started = datetime.now(UTC) - timedelta(minutes=10)
    events = [{"type": "disk_full"}, {"type": "stalled", "ms": 30_000}]
    events.append({"type": "recovered", "checkpointAt": started.isoformat(), "turn": 3})
    for pid in range(1000):
        events.append(
            {"type": "command_started", "pid": pid, "command": f"echo {pid}", "user": "u"}
        )
    edit_catalog(
        (
            "INSERT INTO histories VALUES (?, 'default', ?, ?, ?, ?, ?, NULL, NULL)",
            [history(number, started) for number in range(10_000)],
        ),
        (
            "INSERT INTO events VALUES (?, ?, ?)",
            [(copy_id(1), time.time_ns() // 1000, json.dumps(it)) for it in events],
        ),
    )
    sign_in(page, node.key)
    page.get_by_label("Group by the label").fill("job_id")
    expect(page.locator(".run", has_text="1,000 episodes")).to_have_count(10)
    photo("many-runs")
    link(page, "job_id=7").click()
    expect(row(page, copy_id(7999))).to_be_visible()
    link(page, "Older").click()
    expect(row(page, copy_id(7899))).to_be_visible()
    assert page.locator("*").count() < 1500
    link(page, "10 machine faults").click()
    expect(page.locator("#count")).to_have_text("10 episodes")
    lines = downloaded(page, "Export").read_text().splitlines()
    assert [json.loads(line)["fault"] for line in lines] == ["machine"] * 10
    page.go_back()
    expect(row(page, copy_id(7899))).to_be_visible()

    page.get_by_label("Filter").fill("trial=t1")
    expect(page.locator("#count")).to_have_text("1 episode")
    row(page, copy_id(1)).click()
    findings = ["Timed out", "Disk full", "Stalled", "Recovered"]
    expect(page.locator("#findings b")).to_have_text(findings)
    expect(page.locator("#commands code")).to_have_count(1000)
    expect(page.locator("#commands code").first).to_have_text("echo 0")
    photo("findings")


@pytest.mark.long("the node loads 10,000 paused sandboxes")
def test_ten_thousand_live_sandboxes(node, page, edit_catalog):
    """They are copies of one paused sandbox's row in the catalog."""
    first = create()
    first.pause()
    copy = """
        INSERT INTO sandboxes SELECT ?1, owner, template_id, layers,
            json_set(record, '$.id', ?1, '$.parent', ?2), x'' FROM sandboxes WHERE id = ?3
    """
    names = [first.sandbox_id, *map(copy_id, range(1, 10_000))]
    edit_catalog((copy, [(names[n], names[n // 16], names[0]) for n in range(1, len(names))]))
    sign_in(page, node.key, "live")
    link(page, "Next").click()
    expect(page.locator("#count")).to_have_text("10,000 in all, page 2 of 100")
    assert page.locator("*").count() < 1500
    page.get_by_label("Filter").fill(names[7777])
    expect(page.locator("#count")).to_have_text("1 of 10,000")
    expect(row(page, names[7777])).to_be_in_viewport()
