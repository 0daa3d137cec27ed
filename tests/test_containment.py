"""What a kernel can reach, and that its end costs nothing else."""

import os
import socket
import subprocess

import psutil
import pytest
from support import is_alive
from verdicts import ELEMENTWISE, interpreted, running, target

from harness import sandbox
from harness.errors import InputError, MachineError
from harness.machine import check_disks

PRODUCT = target()
needs_namespaces = pytest.mark.skipif(
    subprocess.run("unshare -Urn true", shell=True, capture_output=True).returncode != 0,
    reason="this machine allows no user namespaces",
)


def test_a_hang_is_killed_with_the_daemon_that_it_started_and_the_next_kernel_passes(tmp_path):
    note = tmp_path / "pid"
    daemon = f"subprocess.run('setsid sleep 600 & echo $! > {note}', shell=True)"
    chatter = "while True: print('alive', flush=True); time.sleep(0.1)"
    failure = interpreted(
        PRODUCT, running(daemon, chatter, above="import subprocess, time"), timeout=2
    ).failure
    assert (failure.kind, failure.where) == ("timeout", "n=1001")
    assert failure.headline == "stopped after 2 s under Triton's interpreter"
    assert not any(
        is_alive(process) for process in psutil.process_iter() if process.pid == int(note.read_text())
    )
    assert interpreted(PRODUCT, ELEMENTWISE).failure is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("KEPT = [b'x' * 2**24 for _ in range(90)]; time.sleep(60)", "more than 1 GiB of host memory"),
        ("[print('x' * 2**20) for _ in range(70)]; time.sleep(60)", "printing more than 64 MiB"),
        ("raise torch.OutOfMemoryError('CUDA out of memory')", "CUDA out of memory"),
        ("raise torch.AcceleratorError('CUDA error: out of memory')", "out of memory"),
        ("raise RuntimeError('Triton Error [CUDA]: out of memory')", "out of memory"),
        ("raise RuntimeError('CUDA_ERROR_OUT_OF_MEMORY')", "OUT_OF_MEMORY"),
    ],
)
def test_a_kernel_that_takes_too_much_is_stopped(monkeypatch, line, cause):
    monkeypatch.setenv("KERNEL_SEARCH_MEMORY_GIB", "1")
    failure = interpreted(PRODUCT, running(line, above="import time")).failure
    assert failure.kind == "resources"
    assert cause in failure.message


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("KERNEL_SEARCH_MEMORY_GIB", "lots")
    with pytest.raises(InputError, match="must be a positive number, not 'lots'"):
        interpreted(PRODUCT, ELEMENTWISE)


@needs_namespaces
def test_a_kernel_cannot_reach_a_server_on_this_machine():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = running(f"socket.create_connection({server.getsockname()})", above="import socket")
        assert "ConnectionRefusedError" in interpreted(PRODUCT, source).failure.message


@needs_namespaces
def test_a_kernel_cannot_read_the_callers_environment():
    source = running(f"open('/proc/{os.getpid()}/environ').read()")
    assert "PermissionError" in interpreted(PRODUCT, source).failure.message


def test_a_kernel_gets_no_keys_and_a_folder_of_its_own(monkeypatch):
    monkeypatch.setattr(sandbox, "_servers", {})
    monkeypatch.setenv("SOME_API_KEY", "hush")
    monkeypatch.setenv("LOG", "postgresql://me:hush@database/runs")
    source = running(
        "assert 'hush' not in str(os.environ) and tempfile.gettempdir() == os.getcwd()",
        "assert os.stat('.').st_mode & 0o77 == 0 and not os.path.exists('task.pickle')",
        "return product(x, w)",
        above="import os, tempfile",
    )
    assert interpreted(PRODUCT, source).failure is None
    sandbox._server("interpret").close()


def test_a_cache_that_cannot_be_written_is_the_machines_fault(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(MachineError, match=r"cannot write under .*file/cache: Not a directory"):
        check_disks(tmp_path)


def test_a_variation_that_ends_the_references_process_is_left_out():
    fragile = target("x * w if (x > 0).any() else os.abort()", extra="import os")
    evidence = interpreted(fragile, ELEMENTWISE)
    assert evidence.failure is None
    assert {"negative", "offset"} & set(evidence.variations) == {"offset"}
