"""The Python API and the exports, on invented runs and on the shipped log."""

import csv
import io
import json
import math
import os
import subprocess
import sys

import pytest
import runs
from hypothesis import given
from hypothesis import strategies as st
from support import REAL_LOG, invoke

import kernel_search
from experiment_log.events import Replayed
from experiment_log.log import ExperimentLog
from harness import ROOT
from harness.evidence import Evidence
from kernel_search import replay
from kernel_search.run import Run
from kernel_search.text import spreadsheet_cell
from kernel_search.world_model.outcomes import leader

PLOTS = ("progress", "ideas", "roofline", "speedups", "predictions", "failures")


def opened(writer, tmp_path):
    return kernel_search.open_log(writer.write(tmp_path / f"{writer.header.id}.db")).run()


def short(ids):
    return [name.partition("-")[2] for name in ids]


@pytest.fixture
def run(tmp_path):
    return opened(runs.small(), tmp_path)


def test_frames_say_what_was_tried_and_what_it_cost(run):
    assert list(run.candidates["score_us"].dropna()) == pytest.approx([200, 50, 60, 300])
    assert run.ideas["outcome"].to_dict() == {
        **{"tiles": "gained", "lean": "no gain", "broken": "failed"},
        **{"modest": "untried", "bold": "untried"},
    }
    assert run.ideas.loc["tiles", "measured_gain"] == pytest.approx(4)
    assert list(zip(short(run.failures.index), run.failures["kind"], strict=True)) == [
        ("c2", "compile"),
        ("c6", "wrong_output"),
    ]
    assert (run.cost["dollars"].sum(), run.cost["dollars"].isna().sum(), run.cost["input_tokens"].sum()) == (
        1,
        1,
        4500,
    )


def test_the_frontier(run):
    frontier = run.frontier
    assert short(frontier.by_shape["candidate"]) == ["c4", "c3"]
    assert list(frontier.by_shape["speedup"]) == [10, 8]
    assert short(frontier.by_workspace.index) == ["c3", "c4", "c1"]
    assert (list(frontier.tried.index), list(frontier.untried.index)) == (
        ["tiles", "lean", "broken"],
        ["bold", "modest"],
    )


def test_a_lineage_and_a_diff(run):
    assert short(run.lineage().index) == ["c1", "c2", "c3"]
    assert short(run.lineage("c5").index) == ["c1", "c2", "c3", "c4", "c5"]
    assert run.diff("c1", run.best).text.endswith("\n-# 1: plain\n+# 3: plain")
    with pytest.raises(kernel_search.InputError, match=r"has no candidate \w+-c9"):
        run.candidate("c9")


def test_an_empty_run_has_the_same_frames_and_plots_that_say_so(run, tmp_path):
    empty = opened(runs.Writer(card=None), tmp_path)
    for name in ("candidates", "ideas", "failures", "cost"):
        assert getattr(empty, name).empty
        assert getattr(empty, name).dtypes.equals(getattr(run, name).dtypes)
    assert (empty.best, empty.frontier.by_shape.empty) == (None, True)
    assert all(getattr(empty.plot, name)().lack for name in PLOTS)


def test_plots_show_the_runs_own_figures(run):
    by_candidates, by_dollars = run.plot.progress().axes
    lines = {line.get_label(): line for line in by_candidates.lines}
    assert list(lines["the best so far"].get_ydata()) == pytest.approx([200, 200, 50, 50, 50, 50])
    levels = [lines[name].get_ydata()[0] for name in ("eager", "torch.compile", "the hardware floor")]
    assert levels == pytest.approx([2000, 400, 20])
    assert list(by_dollars.lines[2].get_xdata()) == [0, 0.25, 0.5, 0.75, 0.75, 1]

    def points(plot):
        return {dots.get_label(): dots.get_offsets().tolist() for dots in plot.axes[0].collections}

    assert points(run.plot.speedups())["over torch.compile"] == [[8, 0], [8, 1]]
    assert points(run.plot.predictions())["gained"] == [pytest.approx([2, 4])]
    assert points(run.plot.ideas())["untried"] == [[2, 2], [0, 4]]
    assert points(run.plot.roofline()) == {"plain n=1": [[1, 40]]}
    assert [bar.get_width() for bar in run.plot.failures().axes[0].patches] == [1, 1]


def test_the_words_of_kernels_and_models_stay_text_in_a_notebook_and_a_terminal(tmp_path):
    log = kernel_search.open_log(path := runs.small(words=runs.HOSTILE).write(tmp_path / "log.db"))
    run = log.run()
    for shown in (log, run, run.best, run.candidate("c2"), run.frontier, run.diff("c1", "c3")):
        html = shown._repr_html_()
        assert ("&lt;script&gt;" in html, "<script" in html, "<img" in html) == (True, False, False)
    printed = [repr(run), repr(run.candidate("c1")), str(run.diff("c1", "c3"))]
    for options in ((), ("--csv",), ("--jsonl",), ("--json",), ("--candidate", f"{run.id}-c2")):
        printed.append(invoke("show", "--log", path, *options).stdout)
    assert all("[/bold]" in text and not set(text) & {"\x1b", "\x9b", "\u202e"} for text in printed)
    tex = opened(runs.small(words=r"$\oops$"), tmp_path)
    assert all(getattr(tex.plot, name)().image("png").startswith(b"\x89PNG") for name in PLOTS)


def test_csv_has_a_row_for_each_candidate_and_no_formula(tmp_path):
    path = runs.small(words=runs.HOSTILE).write(tmp_path / "log.db")
    rows = list(csv.DictReader(io.StringIO(invoke("show", "--csv", "--log", path).stdout)))
    assert [round(float(row["score_us"] or 0)) for row in rows] == [200, 0, 50, 60, 300, 0]
    assert {rows[0]["name"][:5], rows[1]["cause"][:5], rows[2]["finding"][:5]} == {"'=1+1"}
    assert invoke("show", "--csv", "--json", "--log", path).exit_code == 2


@given(st.sampled_from(["", " ", "\t", "\r", "\n "]), st.sampled_from("=+-@"), st.text())
def test_no_cell_starts_like_a_formula(space, sign, rest):
    assert spreadsheet_cell(space + sign + rest).startswith("'")
    assert spreadsheet_cell(f"a{sign}") == f"a{sign}"


def test_json_lines_hold_every_packet_and_mark_those_that_stand():
    lines = [json.loads(line) for line in invoke("show", "--jsonl", "--log", REAL_LOG).stdout.splitlines()]
    run = kernel_search.open_log(REAL_LOG).run()
    standing = {
        line["candidate"]: Evidence.model_validate(line["evidence"]) for line in lines if line["stands"]
    }
    assert standing == {name: run.candidate(name).evidence for name in run.candidates.index}
    assert {line["stage"] for line in lines} == {"without_gpu", "untuned", "tuned", "replay"}


def test_a_replay_is_compared_and_logged_and_a_kernel_that_fails_it_wins_nothing(tmp_path, monkeypatch):
    writer = runs.small()
    view = opened(writer, tmp_path)
    run, best = Run(ExperimentLog(tmp_path / f"{view.id}.db")), view.best.id

    def replay_as(evidence):
        monkeypatch.setattr(
            replay, "check", lambda *_, tuned, **__: tuned["n=2"] == {"mode": "plain"} and evidence
        )
        return replay.replay(run, best)

    assert list(replay_as(writer.evidence((55, 50))).ratios.values()) == [1.1, 1]
    other = writer.evidence((9, 9)).model_copy(
        update={"card": runs.CARD.model_copy(update={"name": "other"})}
    )
    assert replay_as(other).ratios == {}
    assert replay_as(runs.Writer(card=None).evidence("timeout")).verdict == "rejected"
    assert view.refresh().best.id == best  # The interpreter's word does not outweigh a GPU's.
    run.record(Replayed(candidate=best, number=4, evidence=writer.evidence("wrong_output")))
    assert leader(run.candidates.values()) is run.best
    assert short([view.refresh().best.id, *view.frontier.by_shape["candidate"]]) == ["c4"] * 3
    assert (view.candidates.loc[best, "disputed"], math.isnan(view.candidates.loc[best, "score_us"])) == (
        "plain",
        False,
    )


def test_reading_a_log_imports_neither_torch_nor_ray_and_changes_nothing(tmp_path):
    script = """
import sys, kernel_search
run = kernel_search.open_log(sys.argv[1]).run()
run.report(sys.argv[2]), run._repr_html_(), run.lineage(), run.diff("c1", "c2")
print(*sys.modules)
"""
    before = REAL_LOG.read_bytes()
    loaded = subprocess.check_output([sys.executable, "-c", script, REAL_LOG, tmp_path / "a.html"], text=True)
    assert not set(loaded.split()) & {"torch", "triton", "ray", "langgraph"}
    assert REAL_LOG.read_bytes() == before


@pytest.mark.parametrize("path", sorted(REAL_LOG.parent.glob("*.db")), ids=lambda path: path.name)
def test_every_example_log_opens_and_gives_a_report(tmp_path, path):
    run = kernel_search.open_log(path).run()
    run.report(tmp_path / "report.html")
    assert run.best.id in (tmp_path / "report.html").read_text()


def test_a_users_own_harness_beside_a_notebook_does_not_hide_ours(tmp_path):
    def python(code):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    (tmp_path / "harness.py").touch()
    done = python("import kernel_search; from harness import sandbox; print(sandbox.python_path())")
    assert done.stdout.split() == [os.pathsep.join([str(ROOT), str(tmp_path)])], done.stderr
    assert "hides: rename that" in python("import harness, kernel_search").stderr
