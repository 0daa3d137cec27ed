"""Becoming the best. Every time here is simulated, and the sanitizer's reports are written to its format."""

import random

import pytest
from runs import Writer
from simulation import ScriptedModel, SimulatedWorkers, drive, new_run, prompts
from support import invoke
from verdicts import ELEMENTWISE, SIMULATED_GPU, interpreted, job, running, target

from harness import promotion, verify
from harness.evidence import Build, ShapeResult, Timing
from harness.promotion import ROUNDS, Entrant, challenge, weigh
from harness.sanitizer import read_report
from harness.tools import Printed, ToolTrouble


def search(tmp_path, *attempts, seed="run = 100"):
    run = new_run(tmp_path / "log.db", seed)
    return run, drive(run, ScriptedModel(idea=attempts), max_candidates=len(attempts), patience=9)


def test_a_faster_time_alone_does_not_make_a_kernel_the_best(tmp_path):
    _, summary = search(tmp_path, "80", "40 # lucky")
    _, winner, lucky = summary.candidates
    assert (summary.best.id, lucky.verdict, lucky.score_us) == (winner.id, "passed", pytest.approx(20))
    assert "was promoted, at 1.250x the speed of" in summary.best.challenges[0]


def test_a_kernel_that_has_yet_to_bid_is_not_said_to_have_failed(tmp_path):
    writer, page = Writer(), tmp_path / "report.html"
    writer.history[0] = writer.history[0].model_copy(update={"promotes": True})
    writer.kernel((100, 200))
    log = writer.write(tmp_path / "log.db")
    invoke("report", "--log", log, "--out", page)
    for text in (invoke("show", "--log", log).stdout, page.read_text()):
        assert "no kernel has both passed on the GPU and been promoted" in text


def test_a_kernel_that_fails_its_bid_is_rejected_and_goes_back_to_the_coder(tmp_path):
    run, summary = search(tmp_path, "40 # stray", "200")
    seed, stray, _ = summary.candidates
    assert (summary.best.id, stray.verdict, stray.score_us) == (seed.id, "rejected", None)
    assert "read past the end" in prompts(run)["attempt 2 at idea"]


def test_an_incumbent_that_fails_in_a_duel_gives_way(tmp_path):
    _, summary = search(tmp_path, "80 # flaky", "60")
    _, flaky, last = summary.candidates
    assert (flaky.verdict, summary.best.id) == ("rejected", last.id)


def test_kernels_that_are_ready_together_bid_in_turn_and_the_fastest_spares_the_rest(tmp_path):
    run, workers = new_run(tmp_path / "log.db", "run = 100"), SimulatedWorkers()
    for time in (80, 20, 60):
        run.propose(f"takes {time}", f"run = {time}")
    summary = drive(run, ScriptedModel(), workers, model="none")
    assert (summary.best.name, workers.gpu_work.count("challenge")) == ("takes 20", 2)


def test_a_run_whose_seed_fails_its_bid_goes_on(tmp_path):
    _, summary = search(tmp_path, "200", seed="run = 100 # stray")
    assert summary.best.score_us == pytest.approx(100)


@pytest.mark.parametrize("drift", [0.002, 0.01, 0.05])
def test_noise_seldom_promotes_an_equal_and_never_hides_a_large_gain(drift):
    chance = random.Random(0)
    duels = [[chance.lognormvariate(0, drift) for _ in range(ROUNDS)] for _ in range(1000)]
    assert sum(weigh(ratios).won for ratios in duels) <= 20
    assert all(weigh([1.5 * ratio for ratio in ratios]).won for ratios in duels)


def test_a_duel_takes_turns_by_one_method(monkeypatch):
    turns = []

    def under_the_interpreter(made, cases, on_gpu, in_graph=True):
        turns.extend([("sleep" in made.source, in_graph)] * cases[0].timed)
        return verify.call_and_check(made, cases, on_gpu=False, in_graph=in_graph)

    def entrant(source, method):
        made = job(
            target(extra=f"{SIMULATED_GPU}\nfrom harness.child import execute; execute.CALLS = 3"), source
        )
        timing = Timing(median_us=1, spread=0, calls=30, method=method)
        result = ShapeResult(shape="n=2048", knobs={}, error=0, tolerance=1, timing=timing)
        return Entrant(made, made.evidence(Build(), None, [result]))

    monkeypatch.setattr(promotion, "call_and_check", under_the_interpreter)
    monkeypatch.setenv("KERNEL_SEARCH_SANITIZER", "no-such-program")
    slow = running("time.sleep(0.05)", "return product(x, w)", above="import time")
    outcome = challenge(entrant(ELEMENTWISE, "cuda_graph"), entrant(slow, "cuda_events"))
    assert turns == [(is_slow, False) for is_slow in [False, True, True, False] * 2]
    assert (outcome.failure, outcome.gain > 1) == (None, True)


def test_a_thorough_check_tries_every_hidden_shape():
    assert [len(interpreted(target(), ELEMENTWISE, thorough=each).shapes) for each in (False, True)] == [2, 3]


STRAY_READ = """========= COMPUTE-SANITIZER
========= Invalid __global__ read of size 16 bytes
=========     at _rmsnorm+0x1a0 in candidate.py:17
=========     by thread (31,0,0) in block (2,0,0)
=========     Address 0x7f10c4a02ee0 is out of bounds
========= 
Traceback (most recent call last):
========= ERROR SUMMARY: 6 errors
"""  # noqa: W291


def test_the_sanitizer_is_clean_only_if_it_ran_to_the_end():
    assert read_report(Printed(text="========= ERROR SUMMARY: 0 errors", status=0)) is None
    failure = read_report(Printed(text=STRAY_READ, status=1))
    assert failure.kind == "out_of_bounds"
    assert failure.message.endswith(
        "candidate.py:17 by thread (31,0,0) in block (2,0,0) Address 0x7f10c4a02ee0 is out of bounds"
    )
    for text, status in [
        ("ImportError\n========= ERROR SUMMARY: 0 errors", 1),
        ("Error: Device not supported", 0),
    ]:
        with pytest.raises(ToolTrouble, match="did not finish"):
            read_report(Printed(text=text, status=status))
