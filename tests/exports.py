"""Logs to export from, and a user who has none of our packages. The logs' verdicts and times are invented."""

import inspect
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from cuda import pathfinder
from simulation import CARD, DRIVER, usual_settings
from support import KERNEL, RMSNORM, edit

from experiment_log import events
from experiment_log.log import ExperimentLog, RunHeader
from harness.evidence import Evidence, ShapeResult, Timing
from harness.jobs import source_hash
from harness.target import Outline, Target

TWO_SHAPES = Target(
    name="rmsnorm",
    source=f'{RMSNORM.source}\nSHAPES = [{{"rows": 4, "columns": 64}}, {{"rows": 32, "columns": 64}}]\n'
    'CHECK_SHAPES = [{"rows": 3, "columns": 24}]\n',
)
TUNED = {
    "rows=4 columns=64": {"scale": 2, "tile": [1, 2]},
    "rows=32 columns=64": {"scale": 4, "tile": [3, 4]},
}
PREPARING = (
    edit(edit(KERNEL, "def run(", "def launch("), "KNOBS =", "UNUSED =")
    + """
KNOBS = {"scale": [2, 4], "tile": [(1, 2), (3, 4)]}
SEEN = []


def prepare(weight, scale=1):
    SEEN.append(("prepare", scale))
    return weight * scale, scale


def run(state, x, tile=None):
    SEEN.append(("run", state[1], tile))
    return launch(x, state[0] / state[1])
"""
)


def write_log(
    path, target=TWO_SHAPES, source=PREPARING, tuned=TUNED, checked=("rows=3 columns=24",), arch="sm_90"
):
    """A run of one kernel, which passed at `checked` and was timed at `tuned`, if that names any shapes."""
    outline = Outline(shapes=list(tuned), check_shapes=checked, small_shapes=checked)
    card = CARD if tuned else None
    timing = Timing(median_us=10, spread=0.01, calls=30, method="cuda_graph")
    shapes = [ShapeResult(shape=shape, knobs={}, error=0, tolerance=1e-4) for shape in checked]
    shapes += [ShapeResult(shape=s, knobs=tuned[s], error=0, tolerance=1e-4, timing=timing) for s in tuned]
    evidence = Evidence(source_hash=source_hash(source), arch=arch, seed=1, card=card, shapes=shapes)
    return log_evidence(path, target, outline, source, evidence)


def log_evidence(path, target, outline, source, evidence):
    header, card = RunHeader(target=target, outline=outline, arch=evidence.arch), evidence.card
    history = [
        events.Started(stint=1, settings=usual_settings(), card=card, driver=DRIVER),
        events.Proposed(candidate=f"{header.id}-c1", name="seed", source_hash=source_hash(source)),
        events.Checked(
            candidate=f"{header.id}-c1", stage="untuned" if card else "without_gpu", evidence=evidence
        ),
    ]
    ExperimentLog(path, create=True).add_run(header, [source], history)
    return path


def install(package, folder):
    options = [
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-compile",
        "--quiet",
        "--target",
        folder,
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, package], check=True)
    return folder


def alone(folder, *arguments, interpret=True):
    """Python with `folder` and the installed libraries. With -S, it has no way to find this checkout."""
    paths = os.pathsep.join([str(folder), sysconfig.get_path("purelib")])
    environment = os.environ | {"PYTHONPATH": paths, "TRITON_INTERPRET": str(int(interpret))}
    if not interpret:  # Nor has it a way to find NVRTC's wheel.
        nvrtc = str(Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path).parent)
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [nvrtc, os.getenv("LD_LIBRARY_PATH")]))
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def own_test(site, package, interpret=True):
    return alone(site, "-S", "-m", "unittest", f"{package}.test_operator", interpret=interpret)


def as_user(folder, *functions, interpret=True):
    """Call each function there. They see only torch, pytest, warnings and what they import."""
    header = "import sys, warnings, pytest, torch\n"
    header += (
        "sys.modules.update(dict.fromkeys(['kernel_search', 'harness', 'experiment_log', 'isa_corpus']))\n"
    )
    calls = "".join(f"{inspect.getsource(function)}\n{function.__name__}()\n" for function in functions)
    (folder / "user.py").write_text(header + calls)
    return alone(folder, "user.py", interpret=interpret)
