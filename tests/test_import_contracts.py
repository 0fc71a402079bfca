"""Each of the linter's import contracts fails on a copy of the source with an import planted in it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .process import program

ROOT = Path(__file__).parent.parent
FOR_TYPES = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    "
DOWN, CLIENT = "Imports point down", "The client imports nothing of the daemon"
CYCLES, TRIO = "No import cycles, even for types", "A channel and the model know nothing of Trio"
OFFLINE = "The engine imports none of the offline commands"


@pytest.mark.parametrize(
    ("module", "line", "broken"),
    [
        ("broker/driver", "", set()),
        ("broker/driver", "import trio_nsqd.broker.topic", {CYCLES}),
        ("broker/driver", FOR_TYPES + "import trio_nsqd.broker.topic", {CYCLES}),
        ("model/spans", "import trio", {TRIO}),
        ("channel/held", "import trio_nsqd.wakeup", {TRIO}),
        ("broker/broker", "import trio_nsqd.offline.nsqd_format", {OFFLINE, DOWN}),
        ("client/errors", "import trio_nsqd.log.ids", {CLIENT}),
    ],
)
def test_a_contract_can_fail(tmp_path, module, line, broken):
    linter = program("lint-imports", Path(sys.executable).parent)
    shutil.copytree(ROOT / "trio_nsqd", tmp_path / "trio_nsqd", ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "trio_nsqd" / f"{module}.py").open("a") as source:
        print(line, file=source)
    command = [linter, "--no-cache", f"--config={ROOT / 'pyproject.toml'}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = set(re.findall(r"^(.+) BROKEN", done.stdout, re.MULTILINE))
    assert (found, done.returncode) == (broken, bool(broken)), done.stdout
