"""The example target and kernel, ways to vary them, and ways to call the command."""

import json
import secrets
import socket
import subprocess
import sys
import time
import types
from contextlib import suppress

import psutil
from typer.testing import CliRunner

from harness import ROOT
from harness.target import Target, locate_target, read_target
from kernel_search.cli import app

EXAMPLE = ROOT / "examples" / "rmsnorm"
REAL_LOG = ROOT / "examples" / "logs" / "mxfp4_moe_triton.db"
RMSNORM = read_target(EXAMPLE / "target.py")
KERNEL = (EXAMPLE / "kernels" / "seed.py").read_text()
MOE = read_target(locate_target("mxfp4_moe"))
MOE_KERNELS = locate_target("mxfp4_moe").with_name("kernels")


def load(source):
    module = types.ModuleType("loaded")
    exec(source, vars(module))
    return module


def edit(text, old, new):
    assert old in text
    return text.replace(old, new)


def before_launch(statement, kernel=KERNEL):
    """The example kernel, with a line added to the start of `run`."""
    return edit(
        kernel, "    out = torch.empty_like(x)\n", f"    {statement}\n    out = torch.empty_like(x)\n"
    )


def target_with(extra):
    return Target(name="variant", source=f"{RMSNORM.source}\n{extra}\n")


WRONG = edit(KERNEL, "/ columns", "/ BLOCK")  # right only when the row fills the block
MISSPELT = edit(KERNEL, "tl.rsqrt", "tl.inverse_sqrt")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port():
    """From below the range that the system hands out, so that it is still free a moment later."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := 20000 + secrets.randbelow(12000))):
            return port


def tied(arguments, signal):
    """A command that gets `signal` when the thread that started it ends, by whatever means."""
    return ["setpriv", f"--pdeathsig={signal}", *arguments]


def invoke(*arguments):
    """The command, in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def command(*arguments):
    return [sys.executable, "-m", "kernel_search", *map(str, arguments)]


def call(*arguments, cwd=None):
    """The command with --json, in a process of its own: its exit status and its output."""
    done = subprocess.run(command(*arguments, "--json"), capture_output=True, text=True, cwd=cwd, timeout=500)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)
