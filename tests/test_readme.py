"""The README's example and its commands, as they are written there, but for a small budget."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

README = (Path(__file__).parent.parent / "README.md").read_text("utf-8")


def test_the_example_is_tuned_inspected_recorded_and_served(tmp_path):
    (tmp_path / "model.py").write_text(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "AUTOTUNE_BUDGET": "0.5", "PYTHONWARNINGS": "error"}

    def shell(line):
        done = subprocess.run(
            shlex.split(line), cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stderr
        return done.stdout

    compiled, loops, recorded, again = map(shell, re.findall(r"^\$ (autotune .*)", README, re.MULTILINE)[:4])
    assert "default (XLA)" in compiled and "Measured" in compiled
    assert "group g0" in loops
    assert "measured, because" in recorded
    assert "Already measured" in again
    assert json.loads(shell("autotune verify --json"))

    stored = [file for file in (tmp_path / "store").rglob("*") if file.is_file()]
    assert {".bin", ".program"} <= {file.suffix for file in stored}
    assert not [file for file in stored if b"model.py" in file.read_bytes()]
