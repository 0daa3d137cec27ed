"""Selection, closing and calibration, on a simulated GPU with a scripted model."""

import math

import pytest
from pytest import approx
from simulation import ScriptedModel, SimulatedWorkers, drive, insert, new_run, prompts
from support import REAL_LOG

from experiment_log.log import ExperimentLog
from harness.evidence import Timing
from kernel_search.run import Run
from kernel_search.world_model.calibration import calibration
from kernel_search.world_model.outcomes import counter_reading
from kernel_search.world_model.winners import winners

NO_GAIN = [500, 500, 500]


@pytest.fixture
def run(tmp_path):
    return new_run(tmp_path / "log.db")


def order(run, plans, lanes=1, **kernels):
    names = [edit["id"] for edits in plans.values() for edit in edits]
    drive(run, ScriptedModel(plans, **dict.fromkeys(names, NO_GAIN) | kernels), lanes=lanes, patience=1)
    return list(run.selections)


def test_gain_confidence_and_ease_all_count(run):
    plan = [insert("hard", difficulty=5), insert("doubtful", confidence=0.1), insert("good")]
    plan += [insert("small", predicted_gain=1.5)]
    assert order(run, {"plan 1": plan}) == ["good", "hard", "small", "doubtful"]


def test_a_gain_past_the_floor_is_not_believed(tmp_path):
    plan = [
        insert("wild", predicted_gain=50, confidence=0.5),
        insert("sober", predicted_gain=1.3, confidence=0.9),
    ]
    near, far = (new_run(tmp_path / f"{us}.db", f"run = {us}") for us in (24, 2000))
    assert (order(near, {"plan 1": plan})[0], order(far, {"plan 1": plan})[0]) == ("sober", "wild")


def test_a_design_whose_promises_failed_is_believed_less(run):
    designs = [
        insert("boast", predicted_gain=4, confidence=1),
        insert("modest", predicted_gain=1.02, confidence=1),
    ]
    tactics = [
        insert("more_boast", "boast", predicted_gain=1.5),
        insert("more_modest", "modest", predicted_gain=1.3),
    ]
    plans = {"plan 1": designs, "review modest": tactics}
    taken = order(run, plans, boast=[98, 99], modest=[96, 97])
    assert taken == ["boast", "modest", "more_modest", "more_boast"]
    assert calibration(run, [run.tree["boast"]]) < calibration(run, [run.tree["modest"]])
    assert "delivered 10% of the gain that you expected" in prompts(run)["review more_boast"]
    assert "After `boast` you noted: Learnt in review boast." in prompts(run)["review modest"]


def test_calibration_is_log_gain_delivered_over_expected(run):
    order(run, {"plan 1": [insert("only", predicted_gain=4, confidence=1)]}, only=[50, 60])
    assert calibration(run) == approx((math.log(2) + 0.1) / (math.log(4) + 0.1))


def test_lanes_do_not_pile_onto_one_design(run):
    plans = {"plan 1": [insert("a")]}
    plans["review a"] = [insert("a1", "a"), insert("a2", "a"), insert("b", predicted_gain=1.5)]
    assert order(run, plans, lanes=2, a=[70, 70]) == ["a", "a1", "b", "a2"]


def test_an_untried_design_is_worth_something_in_itself(run):
    plans = {"plan 1": [insert("a", predicted_gain=1.03)]}
    plans["review a"] = [insert("a1", "a", predicted_gain=1.02), insert("b", predicted_gain=1.01)]
    assert order(run, plans, a=[98, 98]) == ["a", "b", "a1"]


def test_a_slower_design_lives_on_while_it_improves_and_its_tactics_start_from_it(run):
    plans = {"plan 1": [insert("new"), insert("polish", "new")]}
    order(run, plans, new=[300, 200, 150, 160], polish=[60, 61])
    assert len(run.attempts("new")) == 4
    assert run.selections["polish"].parent == run.attempts("new")[2].id
    assert run.best.origin.idea == "polish"


@pytest.mark.parametrize(("spread", "attempts"), [(0, 4), (0.2, 2)])
def test_a_gain_within_the_noise_is_no_gain(run, monkeypatch, spread, attempts):
    noisy = {"spread": spread, "calls": 30, "method": "cuda_graph"}
    monkeypatch.setattr("simulated_gpu.timing", lambda us: Timing(median_us=us, **noisy))
    order(run, {"plan 1": [insert("only")]}, only=[100, 95, 90, 90])
    assert len(run.attempts("only")) == attempts


@pytest.mark.parametrize(
    ("kernels", "followed", "attempts"),
    [([50, 40, 45], True, 3), ([50, 60, 60, 60], False, 4), (["1 # wrong"] * 3, True, 3)],
    ids=["gaining", "strayed", "buggy"],
)
def test_the_judge_cannot_close_an_idea_that_has_not_had_a_fair_try(run, kernels, followed, attempts):
    drive(
        run, ScriptedModel(finding={"try_again": False, "followed_idea": followed}, only=kernels), patience=3
    )
    assert len(run.attempts("only")) == attempts


def test_with_no_seed_a_gain_is_over_the_fastest_baseline_and_the_counter_is_reported(tmp_path):
    run = new_run(tmp_path / "log.db", seed=None)
    order(run, {"plan 1": [insert("only", counter="dram")]}, only=[500, 500])
    assert (
        "You predicted 2x; it gave 4.00x. The counter that should move, dram, is 20.0."
        in prompts(run)["review only"]
    )


def test_a_pool_favours_the_coder_that_gains_most_for_its_cost(run):
    class Pool(ScriptedModel):
        def answer(self, request, order):
            if request.role != "coder":
                return super().answer(request, order)
            step = 1.0 if order.model == "useless" else 0.8
            return f"run = {2 * run.best.score_us * step}\n# {request.topic}"

    prices = {
        name: {"input": 0, "output": price} for name, price in (("dear", 50), ("useless", 5), ("good", 5))
    }
    options = {"coder_models": list(prices), "prices": prices, "strategy": "chain", "max_candidates": 10}
    calls = {use.model: use.calls for use in drive(run, Pool(), SimulatedWorkers(), **options).models}
    assert (calls["dear"], calls["useless"], calls["good"]) == (1, 1, 8)


def test_winners_and_counters_in_a_real_log():
    """Measured on an H100."""
    run = Run(ExperimentLog(REAL_LOG))
    assert {winner.candidate for winner in winners(run).values()} == {run.best.id}
    for candidate in run.candidates.values():
        candidate.replays.clear()  # One of them disputes the kernel that wins two shapes.
    others = {shape for shape, winner in winners(run).items() if winner.candidate != run.best.id}
    assert others == {"tokens=4 routing=uniform", "tokens=16 routing=uniform"}
    assert counter_reading(run.best, "launches") == approx(11 / 3)
    assert counter_reading(run.best, "dram") == approx(48, abs=1)
