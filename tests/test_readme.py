"""The README's commands, as they are written, and the manual's links."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import call

from harness import ROOT
from harness.targets.mxfp4_moe.target import CHECK_SHAPES

LEFT_OUT = ("make test", "API_KEY=")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "verified"),
    [
        ("--target examples/rmsnorm", {"seed": ("passed", 2)}),
        ("", {"seed": ("passed", len(CHECK_SHAPES) + 1), "sm_90": ("unverified", 0)}),
    ],
    ids=["with a target that compiles quickly", "as they stand"],
)
def test_the_commands_that_need_no_gpu_or_key(tmp_path, arguments, verified):
    """They run in a checkout whose environment is this one. Hidden shapes count among those verified."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    lines = [line for line in "".join(blocks).splitlines() if not any(mark in line for mark in LEFT_OUT)]
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "bin").symlink_to(Path(sys.executable).parent)
    (tmp_path / ".venv" / ".installed").touch()
    alone = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "VENV")}
    alone["ARGS"] = arguments

    done = subprocess.run(
        ["bash", "-ec", "\n".join(lines)], cwd=tmp_path, env=alone, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(words in done.stdout for words in ("Not measured", "360.6 us", "[wgmma-operand-race]"))
    assert sorted(page.name for page in tmp_path.glob("*.html")) == ["moe.html", "report.html"]
    assert (tmp_path / "my-op" / "pyproject.toml").exists()
    kernels = call("show", cwd=tmp_path)[1]["candidates"]
    assert {kernel["name"]: (kernel["verdict"], kernel["verified_shapes"]) for kernel in kernels} == verified


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
