"""The docs' examples run, and the names in them exist."""

import os
import re
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from trio_nsqd.cli.commands import COMMANDS
from trio_nsqd.cli.flags import load
from trio_nsqd.http.routes import ROUTES
from trio_nsqd.options import FLAGS
from trio_nsqd.version import VERSION

from .process import Process, program, request

ROOT = Path(__file__).parent.parent
PATHS = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
PAGES = {name: path.read_text() for name, path in PATHS.items()}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_until_interrupted(command, lines, cwd, env):
    """What a command prints before the reader presses Ctrl-C, after that many lines."""
    # Without --foreground, timeout passes the signal on twice, and a second Ctrl-C cuts a clean stop short.
    shell = ["timeout", "--foreground", "60", "bash", "-c", f"PYTHONUNBUFFERED=1 exec {command}"]
    with subprocess.Popen(shell, cwd=cwd, env=env, stdout=subprocess.PIPE, text=True) as process:
        printed = "".join(process.stdout.readline() for _ in range(lines))
        process.send_signal(signal.SIGINT)
        return printed + process.stdout.read()


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if blocks(text, "console")])
def test_examples(page, spawn, tmp_path):
    """Each `$` line runs against a daemon, in order. In its output, `...` stands for anything and `^C` for Ctrl-C."""
    daemon = spawn()
    addresses = {"4150": daemon.tcp, "4151": daemon.http}
    for port in ("4251", "4351"):  # further nodes
        if f"127.0.0.1:{port}" in PAGES[page]:
            addresses[port] = spawn(data=tmp_path / port).http
    # In one pass, since a real port such as 41512 begins like one of these.
    text = re.sub(r"127\.0\.0\.1:(\d+)", lambda found: addresses.get(found[1], found[0]), PAGES[page])
    if "$ jq" in text:
        program("jq")
    env = os.environ | {"TRIO_NSQD_NSQD_TCP_ADDRESS": daemon.tcp, "TRIO_NSQD_NSQD_HTTP_ADDRESS": daemon.http}
    env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "no_proxy": "127.0.0.1"}
    for source in blocks(text, "python"):
        (tmp_path / source.split()[1]).write_text(source)
    for example in re.split(r"^\$ ", "".join(blocks(text, "console")), flags=re.MULTILINE)[1:]:
        command, _, expected = example.partition("\n")
        if expected.endswith("^C\n"):
            assert run_until_interrupted(command, expected.count("\n") - 1, tmp_path, env) + "^C\n" == expected
            continue
        shell = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(shell, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done
        assert re.fullmatch(".*".join(map(re.escape, expected.strip().split("..."))), done.stdout.strip()), done


def test_the_config_example_loads(tmp_path):
    (source,) = blocks(PAGES["configuration.md"], "toml")
    (tmp_path / "nsqd.cfg").write_text(source)
    assert load([f"--config={tmp_path}/nsqd.cfg"]).max_attempts == tomllib.loads(source)["max_attempts"]


def test_the_containers_variables_and_probes_work(tmp_path):
    (dockerfile,), page = blocks(PAGES["operating.md"], "dockerfile"), PAGES["operating.md"]
    variables = dict(re.findall(r"(TRIO_NSQD_\w+)=(\S+)", dockerfile))
    env = {
        name: re.sub(r"^:\d+$", "127.0.0.1:0", value).replace("/data", str(tmp_path))
        for name, value in variables.items()
    }
    daemon = Process(None, listen=(), env=env).start()
    try:
        assert [request(daemon.http, f"GET {path}")[0] for path in re.findall(r"httpGet: {path: (/\w+)", page)] == [
            200
        ] * 3
        assert (tmp_path / "trio-nsqd.data").is_dir() and ":4150" not in daemon.tcp
    finally:
        assert daemon.stop() == 0


def test_the_alerts_use_real_metrics(spawn):
    metrics = spawn().ok("GET /metrics").decode()
    assert all(name in metrics for name in re.findall(r"\bnsqd_\w+", PAGES["operating.md"]))


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = PATHS[page].parent / (path or page)
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)


def test_the_readme_ends_with_every_page():
    table = PAGES["README.md"].split("\n## ")[-1]
    assert {Path(link).name for link in re.findall(r"\]\((.*?)\)", table)} == set(PAGES) - {"README.md"}


def test_the_changelog_has_this_version():
    assert f"\n## {VERSION}\n" in PAGES["CHANGELOG.md"]


def test_the_references_are_complete():
    assert all(f"`{method} {path}" in PAGES["http.md"] for method, path in ROUTES if "." not in path)
    assert all(f"| `{command}" in PAGES["tools.md"] for command in COMMANDS)
    assert all(f"--{flag.name}`" in PAGES["differences.md"] for flag in FLAGS.values() if "No effect" in flag.help)
    for path in [*(ROOT / "trio_nsqd").glob("[a-z]*"), *(ROOT / "scripts").iterdir()]:
        assert path.name in PAGES["architecture.md"] or path.name in ("py.typed", "benchmark"), path
