"""Different kernels for different shapes. The kernels and their exports are real, and the times simulated."""

import warnings

import pytest
import simulated_gpu
import torch
from exports import PREPARING, TWO_SHAPES, as_user, write_log
from simulation import CARD, ScriptedModel, SimulatedWorkers, drive, insert, new_run, prompts
from support import EXAMPLE, KERNEL
from verdicts import job

from experiment_log.events import Replayed
from harness.check import check
from harness.evidence import Baseline, Build, Failure, ShapeResult, Trial
from harness.jobs import Case
from harness.signature import CallForm, Interface, Signature, read_signature
from harness.target import Outline
from kernel_search import export_kernel
from kernel_search.export.imports import dependencies, self_contained
from kernel_search.loop.mixing import Part, mixed_source
from kernel_search.run import Run
from kernel_search.workers.pool import Compiled
from kernel_search.world_model.memory import Memory

SHAPES = {"rows=4 columns=64": 4, "rows=32 columns=64": 32}
FEW, MANY = SHAPES
OUTLINE = Outline(shapes=list(SHAPES), check_shapes=["rows=3 columns=24"], small_shapes=["rows=3 columns=24"])
LINEAR = "def run(x, weight): return 10 * len(x)"
FLAT = """
KNOBS = {"tile": [(3, 4)]}
def prepare(weight): return 100
def run(state, x, tile=(1, 2)): return state - 20 * (tile == (3, 4))
"""


class Workers(SimulatedWorkers):
    """A kernel here is run, and returns the time that it is to be given."""

    @staticmethod
    def load(source):
        exec(source, names := {})
        return names

    def time(self, job, shape, knobs):
        kernel, x = self.load(job.source), [0] * SHAPES[shape]
        knobs = {name: tuple(value) if isinstance(value, list) else value for name, value in knobs.items()}
        return kernel["run"](*((kernel["prepare"](0), x) if "prepare" in kernel else (x, 0)), **knobs)

    async def compile(self, job, cases, spread=True):
        space = {
            name: [list(value) if isinstance(value, tuple) else value for value in values]
            for name, values in self.load(job.source).get("KNOBS", {}).items()
        }
        return Compiled(Build(knob_space=space))

    async def on_cpu(self, function, job, cases):
        form = {"listed": 0, "seed": 0, "outputs": None, "reuses_outputs": False, "prepare_knobs": "{}"}
        form["inputs"] = {name: {"type": "int", "text": "0"} for name in ("x", "weight")}
        knobs = [repr({name: tuple(value) for name, value in case.knobs.items()}) for case in cases]
        interface = {"constants": ["weight"], "traced": None, "reference_writes": False}
        return Signature(
            interface=Interface(has_prepare="prepare" in job.source, **interface),
            calls=[CallForm(shape=FEW, run_knobs=text, **form) for text in knobs],
        )

    async def on_gpu(self, card, function, *arguments, using=()):
        return getattr(self, function.__name__)(*arguments)

    def time_baseline(self, target, name, seed, timeout):
        times = {"eager": (80, 1000), "torch.compile": (1000, 160)}[name]
        return Baseline(name=name, timings=dict(zip(SHAPES, map(simulated_gpu.timing, times), strict=True)))

    def sweep(self, job, settings):
        return [Trial(shape=s, knobs=k, median_us=self.time(job, s, k)) for s in SHAPES for k in settings]

    def measure(self, job, build, card, tuned):
        def result(shape, knobs):
            took = simulated_gpu.timing(self.time(job, shape, knobs))
            return ShapeResult(shape=shape, knobs=knobs, error=0, tolerance=1, timing=took)

        return job.evidence(build, None, [result(shape, tuned.get(shape, {})) for shape in SHAPES], card)

    challenge = staticmethod(simulated_gpu.challenge)


def search(tmp_path, *kernels):
    run = new_run(tmp_path / "log.db", None, TWO_SHAPES, OUTLINE)
    for kernel in kernels:
        run.propose("start", kernel)
    return run, go_on(run)


def go_on(run, model=None):
    return drive(run, model or ScriptedModel(), Workers(), profile=False, settings_per_round=2, patience=1)


def test_kernels_that_win_at_different_shapes_are_mixed_once(tmp_path):
    run, summary = search(tmp_path, LINEAR, FLAT)
    assert summary.best.name == "mix of c2, c1"
    assert [t.median_us for t in summary.best.evidence.timings.values()] == [40, 80]
    assert summary.best.knobs == {FEW: {"pick": "c1/1"}, MANY: {"pick": "c2/1"}}
    assert "was promoted, at 1.414x the speed of" in summary.best.challenges[0]
    assert len(go_on(Run(run.log)).candidates) == 3
    assert list(Memory(run.log, TWO_SHAPES, "sm_90").best_kernels(CARD).values()) == [FLAT, LINEAR]


def test_the_headline_is_against_the_fastest_baseline_of_each_shape(tmp_path):
    _, summary = search(tmp_path, LINEAR)
    assert summary.best.speedups["eager"] == pytest.approx(2.5)
    assert summary.best.speedup == pytest.approx(1)


def test_there_is_no_mix_unless_it_would_gain(tmp_path):
    _, summary = search(tmp_path, LINEAR, "def run(x, weight): return 39.4 if len(x) == 4 else 999")
    assert (len(summary.candidates), summary.best.mixed_us < summary.best.score_us) == (2, True)


def test_a_kernel_that_wins_a_shape_cannot_slip_past_promotion_in_a_mix(tmp_path):
    run, _ = search(tmp_path, FLAT)
    run.propose("start", f"{LINEAR} # stray")
    summary = go_on(run)
    flat, _, mix = summary.candidates
    assert (summary.best.id, mix.failure.kind) == (flat.id, "out_of_bounds")


def test_a_mix_falls_with_any_of_its_parts(tmp_path):
    run, _ = search(tmp_path, LINEAR, FLAT)
    linear, flat, mix = run.candidates.values()
    wrong = linear.evidence.model_copy(update={"failure": Failure(kind="wrong_output", message="a race")})
    run.record(Replayed(candidate=linear.id, number=1, evidence=wrong))
    assert (run.best, mix.disputed) == (flat, f"its part {linear.id} has failed: a race")


def test_a_search_goes_on_from_written_kernels_and_mixes_those_again(tmp_path):
    class Model(ScriptedModel):
        def answer(self, request, order):
            faster = "def run(x, weight): return 5 * len(x)"
            return faster if request.role == "coder" else super().answer(request, order)

    run, _ = search(tmp_path, LINEAR, FLAT)
    summary = go_on(run, Model({"plan 2": [insert("steeper")]}))
    assert [c.name for c in summary.candidates[2:]] == ["mix of c2, c1", "steeper/1", "mix of c4, c2"]
    assert summary.best.score_us == pytest.approx(40)
    assert not any("_MODULES" in prompt for prompt in prompts(run).values())


REAL = (KERNEL, [{"num_warps": 2}]), (PREPARING, [{"scale": 2, "tile": tile} for tile in ([1, 2], [3, 4])])
PICKS = {FEW: {"pick": "c1/1"}, MANY: {"pick": "c2/2"}}


def real_mix(tmp_path, *kernels):
    run = new_run(tmp_path / "parts.db", None, TWO_SHAPES, OUTLINE)
    parts = []
    for source, settings in kernels:
        run.propose("start", source)
        signature = read_signature(job(TWO_SHAPES, source), [Case(shape=FEW, knobs=k) for k in settings])
        parts.append(Part(run.written[-1], source, signature))
    return mixed_source(parts)


def each_shape_gets_its_own_kernel():
    import rmsnorm_kernel as package

    warnings.simplefilter("error", package.FallbackWarning)
    layer = package.prepare(weight := torch.randn(64))
    for rows in (4, 32):
        x = torch.randn(rows, 64)
        torch.testing.assert_close(layer(x), package.target.reference(x, weight))
    assert package.kernel.c2.SEEN == [("prepare", 2), ("run", 2, (3, 4))]


def test_a_mix_of_real_kernels_passes(tmp_path):
    evidence = check(TWO_SHAPES, real_mix(tmp_path, *REAL), tuned=PICKS)
    assert (evidence.failure, {kernel.warps for kernel in evidence.build.kernels}) == (None, {1, 2})


@pytest.mark.slow
def test_an_exported_mix_picks_by_shape(tmp_path):
    log = write_log(tmp_path / "log.db", source=real_mix(tmp_path, *REAL), tuned=PICKS)
    export_kernel(log=log, out=tmp_path)
    as_user(tmp_path, each_shape_gets_its_own_kernel)


def test_a_part_in_cuda_is_given_the_exports_own_launcher(tmp_path):
    source = real_mix(tmp_path, ((EXAMPLE / "kernels" / "in_cuda.py").read_text(), [{}]), (KERNEL, [{}]))
    exec(exported := self_contained(source), names := {})
    assert type(names["c1"].rmsnorm).__module__ == "bundled_cuda_launcher"
    assert {"cuda-bindings>=12.9", "triton>=3.6"} <= set(dependencies(exported, "").declared)
