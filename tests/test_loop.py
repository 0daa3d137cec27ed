"""The loop, its limits and its prompts, on a simulated GPU with a scripted model."""

import re

import pytest
from pytest import approx
from simulation import KNOWLEDGE, ScriptedModel, SimulatedWorkers, drive, insert, new_run, prompts

from experiment_log import events
from kernel_search.cli import output, views
from kernel_search.loop.budget import count_tokens, kernel_allowance

ATTEMPTS = {"good": ["1 # wrong", 80, 40, 39.9, 50], "bad": ["30 # fragile", 200, 300]}


def test_ideas_go_on_while_they_gain_and_are_judged_after_tuning(tmp_path, capsys):
    run = new_run(tmp_path / "log.db")
    summary = drive(run, ScriptedModel(**ATTEMPTS))
    assert [c.score_us for c in run.attempts("good")] == approx([None, 40, 20, 19.95, 25])
    assert [c.score_us for c in run.attempts("bad")] == approx([30, 100, 150])
    assert summary.best.knobs == {"n=1": {"BLOCK": 2}}
    assert summary.best.speedups["seed, untuned"] == approx(100 / 20)  # 19.95 is within the noise of that.
    assert [idea.measured_gain for idea in summary.ideas] == approx([50 / 19.95, 50 / 30])

    asked = prompts(run)
    assert "| n=1 | 50.0 | 10.0 | 50.0 | 0 | BLOCK=2 |" in asked["plan 1"]
    assert "| BLOCK=2 | 1 of 1 shapes | 1.00 | 1.00 at n=1 |" in asked["plan 1"]
    assert "| defaults | 0 of 1 shapes | 2.00 | 2.00 at n=1 |" in asked["plan 1"]
    assert "look up wgmma-operand-race" in asked["attempt 1 at good"]
    assert "failed with `limit`, such as BLOCK=4 at n=1: too large" in asked["plan 1"]
    assert "The tuned knobs did not pass" in asked[f"judge {run.attempts('bad')[0].id}"]
    assert "-run = 100\n+run = 1 # wrong" in asked[f"judge {run.attempts('good')[0].id}"]
    assert "You predicted 2x; it gave 2.51x" in asked["review good"]

    output.emit(summary, views.summary(summary), as_json=False)
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("50.0% of the floor", "50.00x as fast as eager", "1 wrong_output"))


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_cut_off_after_any_event_ends_the_same_and_pays_for_no_reply_twice(tmp_path, stride):
    attempts = {"only": ["1 # wrong", 80, 90, 95]}
    whole = new_run(tmp_path / "whole.db")
    expected = [c.score_us for c in drive(whole, ScriptedModel(**attempts)).candidates]
    history = [event.model_dump_json() for _, event in whole.log.events(whole.id)]
    for cut in [*range(3, 29), *range(len(history) - 9, len(history))][::stride]:
        run = new_run(tmp_path / f"{cut}.db")
        for candidate in whole.candidates.values():
            run.log.add_source(whole.source(candidate))
        for line in history[2:cut]:
            run.record(events.EVENT.validate_json(line.replace(whole.id, run.id)))
        answered = {run.requests[request].topic for request in run.replies}
        model = ScriptedModel(**attempts)
        assert [c.score_us for c in drive(run, model).candidates] == expected
        assert not answered & set(model.topics)


@pytest.mark.parametrize(("limit", "written"), [({"max_candidates": 3}, 3), ({"max_dollars": 2}, 1)])
def test_limits_stop_a_run_and_can_be_raised(tmp_path, limit, written):
    run, model = new_run(tmp_path / "log.db"), ScriptedModel(**ATTEMPTS)
    summary = drive(run, model, lanes=1, **limit)
    assert (summary.status, len(summary.candidates) - 1) == ("finished", written)
    assert "limit" in summary.reasons[0]
    assert len(drive(run, model, lanes=1).candidates) - 1 == 8


def test_lanes_do_not_overrun_the_limit_of_candidates(tmp_path):
    model = ScriptedModel(**{name: [90, 80, 70] for name in "abcd"})
    assert len(drive(new_run(tmp_path / "log.db"), model, lanes=4, max_candidates=5).candidates) - 1 == 5


def test_diagnoses_and_lookups_bring_cards_into_prompts_and_the_log_says_which(tmp_path):
    class Curious(ScriptedModel):
        def answer(self, request, order):
            asks = request.role == "coder" and not request.lookups
            return "LOOKUP: stmatrix\nLOOKUP: numerics" if asks else super().answer(request, order)

    run = new_run(tmp_path / "log.db")
    drive(run, Curious(only=[80]), max_candidates=1)
    first, second = run.asked("attempt 1 at only")
    assert "k at n=1: warps wait on global loads" in first.prompt
    assert (first.cards, "pipelining" in first.skills) == (["memory-latency"], True)
    assert (second.cards[0], second.skills[0]) == ("stmatrix", "numerics")
    cards = {card.id: card for card in KNOWLEDGE.corpus.entries}
    assert all(cards[name].shown in second.prompt for name in second.cards)
    assert len(run.attempts("only")) == 1


def test_lanes_together_never_pass_the_limit_of_dollars_and_lose_nothing_to_waiting(tmp_path):
    run, model = new_run(tmp_path / "log.db"), ScriptedModel(**{name: [90, 80, 70, 60] for name in "abcd"})
    assert drive(run, model, lanes=4, max_dollars=3.5).dollars == 3
    assert drive(run, model, lanes=4, max_dollars=7).dollars == 7


def test_a_call_that_was_cut_off_counts_at_its_most(tmp_path):
    run = new_run(tmp_path / "log.db")
    drive(run, ScriptedModel(**ATTEMPTS), max_dollars=1)
    run.record(events.Sent(call=2, request=run.pending[0].id, model="scripted", most_dollars=1))
    summary = drive(run, ScriptedModel(**ATTEMPTS), max_dollars=3)
    assert (summary.dollars, summary.models[0].known_dollars) == (None, 2)


def test_a_compile_error_goes_straight_back_to_the_coder(tmp_path):
    run, workers = new_run(tmp_path / "log.db", seed=None), SimulatedWorkers()
    model = ScriptedModel(only=["9 # typo", "8 # typo"])
    drive(run, model, workers)
    assert model.topics == ["plan 1", "attempt 1 at only", "attempt 2 at only", "review only", "plan 3"]
    assert set(workers.gpu_work) == {"time_baseline"}
    assert "no name 'tl7'" in prompts(run)["attempt 2 at only"]
    assert "only/2: rejected (compile: no name 'tl7')" in prompts(run)["review only"]


def test_a_chain_has_no_planner_and_one_lane_and_never_gives_up(tmp_path):
    run, model = new_run(tmp_path / "log.db"), ScriptedModel(chain=[200, "1 # wrong", 300, 400, 20])
    summary = drive(run, model, strategy="chain", lanes=4, max_candidates=5)
    assert {request.role for request in run.requests.values()} == {"coder", "judge"}
    assert [c.parent for c in summary.candidates[1:]] == [c.id for c in summary.candidates[:-1]]
    assert summary.best.score_us == approx(10)


def test_the_coder_sees_the_best_a_contrast_and_a_second_parent(tmp_path):
    plan = [insert(name, confidence=sure) for name, sure in (("fast", 1), ("slow", 0.9), ("odd", 0.8))]
    plan += [insert("both", "slow", second_parent="odd")]
    kernels = {"fast": [20, 21], "slow": [60, 61], "odd": [70, 71], "both": [50, 51]}
    run = new_run(tmp_path / "log.db")
    drive(run, ScriptedModel({"plan 1": plan}, **kernels), lanes=1, patience=1)
    parts = dict(part.split("\n", 1) for part in prompts(run)["attempt 1 at both"].split("\n## ")[1:])
    assert "run = 60" in parts["The kernel to start from"]
    assert "run = 70" in parts["The kernel to combine it with"]
    assert "run = 20" in parts["The run's best"]
    assert "run = 21" in parts["For contrast"]


def test_the_judge_has_two_modes(tmp_path):
    run = new_run(tmp_path / "log.db")
    drive(run, ScriptedModel(only=["1 # wrong", 80, 80, 80]))
    repair, optimise = (prompts(run)[f"judge {attempt.id}"] for attempt in run.attempts("only")[:2])
    assert ("how to repair" in repair, "how to optimise" in optimise) == (True, True)


@pytest.mark.parametrize("budget", [4000, 7000, 15_000])
def test_prompts_keep_their_prefix_their_budget_and_whole_tables_however_long_the_run(tmp_path, budget):
    run, wordy = new_run(tmp_path / "log.db"), "é " * 1990
    drive(run, ScriptedModel(), prompt_tokens=budget, max_candidates=0)
    largest = "# " + "x" * (3 * kernel_allowance(run.header.target, run.settings) - 100)
    names = [f"idea{number}_{'x' * 38}" for number in range(50)]
    plans = {"plan 1": [insert(name, intent=wordy, counter="dram") for name in names]}
    kernels = {name: [f"1 # wrong {largest}", f"80 {largest}", "90", "95"] for name in names}
    model = ScriptedModel(plans, {"finding": wordy}, **kernels)
    assert len(drive(run, model, prompt_tokens=budget, max_candidates=17).candidates) == 18
    requests = run.requests.values()
    assert max(count_tokens(request.prompt) for request in requests) <= budget
    (prefix,) = {request.prompt[: request.prefix_length] for request in requests}
    assert run.header.target.source.strip() in prefix
    for request in requests:
        assert not request.candidate or run.source(run.candidates[request.candidate]) in request.prompt + "\n"
        for table in re.findall(r"(?:^\|.*\n)+", request.prompt, re.MULTILINE):
            assert len({row.count("|") for row in table.splitlines()}) == 1
            assert len(table.splitlines()) > 2


@pytest.mark.parametrize(("us", "rounds"), [(90, 3), (500, 1)])
def test_a_starting_kernel_far_behind_the_best_is_not_tuned_to_the_end(tmp_path, us, rounds):
    run = new_run(tmp_path / "log.db")
    drive(run, ScriptedModel(), tuning_rounds=3)
    run.propose("late", f"run = {us}")
    drive(run, ScriptedModel(), tuning_rounds=3, settings_per_round=2)
    late = run.attempts(None)[-1]
    assert (len(late.sweeps), late.profile is None) == (rounds, rounds < 3)


def test_of_kernels_that_have_been_judged_only_the_best_is_profiled_later(tmp_path):
    run = new_run(tmp_path / "log.db")
    drive(run, ScriptedModel(idea=[80, 90, 95]), profile=False)
    drive(run, ScriptedModel())
    assert [attempt.profile is not None for attempt in run.attempts("idea")] == [True, False, False]


@pytest.mark.parametrize("profile", [True, False])
def test_the_judge_is_told_when_a_timed_kernel_has_no_profile(tmp_path, profile):
    run = new_run(tmp_path / "log.db")
    drive(run, ScriptedModel(idea=[80, 90, 95]), profile=profile)
    asked = prompts(run)[f"judge {run.attempts('idea')[0].id}"]
    assert ("It has not been profiled" in asked) != profile


@pytest.mark.parametrize(("lanes", "count"), [(2, "two to four"), (12, "12")])
def test_the_planner_is_asked_for_ideas_enough_for_the_lanes(tmp_path, lanes, count):
    run = new_run(tmp_path / "log.db")
    drive(run, ScriptedModel(only=[200, 300, 400]), lanes=lanes)
    assert f"Insert {count} whole designs" in prompts(run)["plan 1"]
    assert f"{lanes} lanes have no idea" in prompts(run)["review only"]


def test_a_kernel_too_slow_for_the_interpreter_is_left_to_the_gpu_if_the_run_waits_for_one(tmp_path):
    alone, waiting = (new_run(tmp_path / "log.db", seed="run = 80 # laborious") for _ in range(2))
    (candidate,) = drive(alone, ScriptedModel(), card=None).candidates
    assert candidate.verdict == "rejected"
    (candidate,) = drive(waiting, ScriptedModel(), card=None, wait_for_gpu=True).candidates
    assert candidate.verdict == "unverified"
    assert drive(waiting, ScriptedModel()).best.score_us == approx(40)
