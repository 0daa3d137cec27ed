"""Batches. The GPUs are simulated, and the replies scripted."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from cluster import RAY, Cluster, answer_from
from simulation import ScriptedModel, drive, new_run, usual_settings
from support import command, free_port, invoke

from harness.errors import InputError
from kernel_search.batch import budget
from kernel_search.batch.listing import read_listing
from kernel_search.batch.scores import Row, row_of, total
from kernel_search.cli import output, views

TARGET = """import torch
SHAPES = [{"n": 1}]
def make_inputs(n):
    return {"x": torch.randn(n)}
def reference(x):
    return x
"""


@pytest.fixture
def listing(tmp_path):
    for name, seed in (("fast", 100), ("slow", 4000)):
        (tmp_path / "ops" / name / "kernels").mkdir(parents=True)
        (tmp_path / "ops" / name / "target.py").write_text(f"{TARGET}# {name}")
        (tmp_path / "ops" / name / "kernels" / "seed.py").write_text(f"run = {seed}")
    (tmp_path / "ops" / "broken.py").write_text("def (")
    (file := tmp_path / "night.yaml").write_text("targets: [ops/*, absent.py]\ntuning_rounds: 1\n")
    return file


@pytest.mark.slow
def test_a_batch_outlives_its_bad_targets_keeps_to_one_budget_and_goes_on(listing, server, postgres):
    """A call costs a dollar, and may cost ten."""
    log = postgres.new_database()
    shutil.copytree(listing.parent / "ops" / "fast", listing.with_name("rmsnorm"))
    listing.write_text(
        listing.read_text().replace("absent.py", "absent.py, rmsnorm")
        + "prices: {openai/scripted: {input: 0, output: 10000}}\nreply_tokens: 1000\n"
    )
    repeated = answer_from(server, log, ScriptedModel(tiles=[3000, "typo", "typo", "typo"]))

    def batch(*options):
        with cluster.driver("batch", listing, "--log", log, *options) as driver:
            return json.load(driver.stdout), driver.wait()

    with Cluster() as cluster:
        cluster.join()
        scores, status = batch("--model", "openai/scripted", "--max-dollars", 23)
        broken, fast, slow, absent, namesake = scores["targets"]
        assert status == 2
        assert "SyntaxError" in broken["problem"]
        assert "no target" in absent["problem"]
        assert "both a built-in target and a folder" in namesake["problem"]
        assert [row["speedup"] for row in (fast, slow)] == pytest.approx([20, 2 / 3])
        assert (fast["dollars"], slow["dollars"]) == (2, 2)
        assert (scores["passed"], scores["share_faster"], scores["dollars"]) == (2, 1 / 5, 4)
        assert scores["geometric_mean"] == pytest.approx((20 * 2 / 3) ** 0.5)

        again, _ = batch("--max-dollars", 100)
    assert [(row["run"], row["reasons"]) for row in again["targets"][1:3]] == [
        (row["run"], ["the planner has no usable ideas left"]) for row in (fast, slow)
    ]
    assert (again["dollars"], repeated) == (len(server.requests), [])


@pytest.mark.slow
def test_a_batch_runs_as_a_ray_job(listing, tmp_path):
    listing.write_text("ops/fast\nops/slow\n")
    (tmp_path / "harness.py").write_text("raise SystemExit('this is the user\\'s own')")
    with Cluster("--include-dashboard=true", f"--dashboard-port={(port := free_port())}") as cluster:
        node = cluster.join()
        submit = [
            *RAY,
            "job",
            "submit",
            f"--address=http://127.0.0.1:{port}",
            f"--working-dir={tmp_path}",
            "--",
        ]
        job = command("batch", listing.name, "--log", tmp_path / "log.db")
        done = subprocess.run(
            [*submit, *job], env=os.environ | cluster.environment, capture_output=True, text=True
        )
        assert (done.returncode, "2 of 2 targets passed" in done.stdout) == (0, True), (
            done.stdout + done.stderr
        )
        assert "measure" in node.work
        assert list(node.folder.glob("session_*/runtime_resources/working_dir_files/*/night.yaml"))


def test_each_run_gets_an_even_share_of_what_is_left(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(budget, "time", clock)
    a, b, c, dropped = runs = [
        SimpleNamespace(id=name, minutes=0, spending=SimpleNamespace(charge=0)) for name in "abcd"
    ]
    dropped.spending.charge = 10
    shares = budget.Budget(usual_settings(max_dollars=100, max_minutes=60), runs, turns=3, at_once=2)
    first, second = shares.share(a), shares.share(b)
    assert (first.max_dollars, first.max_minutes, second.max_dollars) == (30, 30, 30)
    a.spending.charge, clock.monotonic = 5, lambda: 600
    shares.settle(a)
    third = shares.share(c)
    assert (third.max_dollars, third.max_minutes) == (55, 50)


@pytest.mark.parametrize(("seed", "score"), [(1000, 0.5), (10, 1), (5, 1), (1990, 1 / 3)])
def test_the_sol_score_is_a_half_at_the_baseline_and_one_at_the_floor(tmp_path, capsys, seed, score):
    drive(
        run := new_run(tmp_path / "log.db", f"run = {seed}"), ScriptedModel(), model="none", tuning_rounds=0
    )
    scores = total("night", [row_of(run, None), Row(target="bad", problem="it is broken")], False)
    assert scores.targets[0].sol_score == pytest.approx(score)
    output.emit(scores, views.batch(scores), as_json=False)
    printed = capsys.readouterr().out
    assert all(text in printed for text in (f" {score:.2f} ", "bad: it is broken", "1 of 2 targets passed"))


@pytest.mark.parametrize(
    "text",
    [
        "mxfp4_moe\n\n# the rest\nops/fast  # first\n'ops/slow'\n",
        "- mxfp4_moe\n- ops/fast\n- ops/slow\n- ops/fast",
        "\ufefftargets:\r\n  - mxfp4_moe\r\n  - ops/[fs]*\r\n",
        '{"targets": ["mxfp4_moe", "ops/fast", "ops/slow"]}',
    ],
)
def test_a_listing_is_lines_or_yaml_and_its_paths_start_from_its_folder(listing, text):
    listing.write_text(text)
    assert read_listing(listing).targets == [
        "mxfp4_moe",
        *(f"{listing.parent}/ops/{n}" for n in ("fast", "slow")),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing", "lists no targets"),
        ("target: [a]", "under `targets`"),
        ("- a\n- b: c", "target 2"),
        ("- [", "YAML"),
    ],
)
def test_a_bad_listing_is_refused(listing, text, cause):
    listing.write_text(text)
    with pytest.raises(InputError, match=cause):
        read_listing(listing)


def test_a_misspelt_setting_stops_a_batch_before_it_has_a_log(listing, tmp_path):
    listing.write_text("targets: [mxfp4_moe]\nmax_dolars: 5")
    result = invoke("batch", listing, "--log", log := tmp_path / "log.db")
    assert (result.exit_code, "did you mean max_dollars" in result.stderr, log.exists()) == (2, True, False)
