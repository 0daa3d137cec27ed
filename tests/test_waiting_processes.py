"""The processes that wait between verdicts, as they do on a GPU, here under the interpreter."""

import psutil
import pytest
import torch
from support import is_alive, wait_until
from verdicts import ELEMENTWISE, computing, interpreted, job, running, target

from harness import sandbox, verify
from harness.child.blame import Rejection
from harness.child.handover import Handover
from harness.errors import MachineError
from harness.jobs import Calls, Tray


@pytest.fixture
def waiting(monkeypatch):
    """Lists the server's children."""
    monkeypatch.setattr(sandbox, "keeps_processes", lambda mode: True)
    server = psutil.Process(sandbox._server("interpret").process.pid)
    return lambda: set(server.children())


def noting(path, reference="x * w"):
    """A target whose reference writes down the process that it runs in."""
    note = f"def noted(y): print(os.getpid(), file=open({str(path)!r}, 'a')); return y"
    return target(f"noted({reference})", extra=f"import os\n{note}")


def last_referee(path):
    return int(path.read_text().split()[-1])


def test_a_referee_outlasts_bad_kernels_and_gives_way_for_another_target(waiting, tmp_path):
    path = tmp_path / "processes"
    assert interpreted(noting(path), ELEMENTWISE).failure is None
    referee = last_referee(path)
    for source, kind in [(computing("x"), "wrong_output"), (running("__import__('os').abort()"), "crash")]:
        assert interpreted(noting(path), source).failure.kind == kind
    assert interpreted(noting(path), ELEMENTWISE).failure is None
    assert last_referee(path) == referee
    assert interpreted(noting(path, "x + w"), computing("x + w")).failure is None
    assert referee not in {last_referee(path), *(process.pid for process in waiting())}


def test_a_kernel_finds_nothing_of_the_last_and_no_line_to_the_referee(waiting):
    source = running(
        "assert not hasattr(torch, 'was_here') or torch.was_here is MARK",
        "torch.was_here = MARK",
        "assert sum(map(is_socket, range(99))) == 1",
        "return product(x, w)",
        above="import os; MARK = object()\n"
        "is_socket = lambda n: 'socket' in os.path.realpath(f'/proc/self/fd/{n}')",
    )
    assert [interpreted(target(), source).failure for _ in range(2)] == [None, None]


def test_waiting_processes_that_die_cost_no_verdict(waiting):
    assert interpreted(target(), ELEMENTWISE).failure is None
    for process in wait_until(lambda: len(waiting()) == 2 and waiting()):
        process.kill()
        wait_until(lambda process=process: not is_alive(process))
    assert interpreted(target(), ELEMENTWISE).failure is None


def test_a_referee_that_dies_in_a_check_is_the_machines_fault_and_is_replaced(waiting, tmp_path):
    fragile = target(f"os.abort() if os.path.exists({str(tmp_path / 'now')!r}) else x * w", extra="import os")
    assert interpreted(fragile, ELEMENTWISE).failure is None
    (tmp_path / "now").touch()
    with pytest.raises(MachineError, match="the reference failed"):
        interpreted(fragile, ELEMENTWISE)
    (tmp_path / "now").unlink()
    assert interpreted(fragile, ELEMENTWISE).failure is None


def test_a_tray_that_is_lost_with_its_referee_is_not_blamed_on_the_kernel(monkeypatch):
    lost = Tray(handle="", size=1, cases=99)
    monkeypatch.setattr(verify, "_with_tray", lambda calls: calls.model_copy(update={"tray": lost}))
    unshared = target(extra="from harness.child import execute; execute.borrow = lambda tray: None")
    with pytest.raises(MachineError, match="was lost"):
        interpreted(unshared, ELEMENTWISE)


def test_waiting_processes_end_with_their_server(waiting):
    interpreted(target(), ELEMENTWISE)
    processes = waiting()
    sandbox._server("interpret").close()
    assert processes
    assert not any(map(is_alive, processes))


def test_outputs_that_outgrow_the_tray_go_through_files(tmp_path):
    calls = Calls(job=job(target(), ELEMENTWISE), cases=[], outputs=tmp_path, on_gpu=False)
    tray = torch.zeros(2048, dtype=torch.uint8)
    outputs = [
        torch.rand(3) < 0.5,
        torch.randn(4, 5).T.double(),
        torch.randn(600),
        torch.tensor(2j),
        tray[:0],
    ]
    Handover(calls, tray).put(outputs, 0, "first")
    taken = Handover(calls, tray).take(0, "first")
    assert all(a.dtype == b.dtype and a.equal(b) for a, b in zip(taken, outputs, strict=True))
    in_tray = [x.untyped_storage().data_ptr() == tray.data_ptr() for x in taken]
    assert in_tray == [True, True, False, True, True]
    with pytest.raises(Rejection) as refused:
        Handover(calls, tray[:512]).take(0, "first")
    assert refused.value.failure.kind == "tampering"


def test_cases_that_outgrow_the_tray_are_all_checked_in_turn(monkeypatch):
    whole, batches = interpreted(target(), ELEMENTWISE), []

    def three_at_a_time(calls):
        batches.append(calls.cases[:3])
        return calls.model_copy(update={"cases": batches[-1]})

    monkeypatch.setattr(verify, "_with_tray", three_at_a_time)
    assert interpreted(target(), ELEMENTWISE).variations == whole.variations
    assert [batch[0].variation for batch in batches] == [""] * 4
    assert "heavy_tails" in interpreted(target(), computing("tl.minimum(x, 20.0) * w")).failure.where
