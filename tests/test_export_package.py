"""Exports in use. The functions given to `as_user` run in processes that cannot import our packages."""

import json
import sys
import tomllib
import warnings

import pytest
import torch
from exports import PREPARING, TWO_SHAPES, alone, as_user, install, own_test, write_log
from runs import HOSTILE
from support import EXAMPLE, KERNEL, REAL_LOG, call, invoke

from harness.check import check
from harness.errors import InputError
from harness.formats import read_kernel
from harness.target import Target
from kernel_search import export_kernel


def each_range_of_shapes_gets_its_knobs():
    import rmsnorm_kernel as package

    warnings.simplefilter("error", package.FallbackWarning)
    weight = torch.randn(64)
    layer = package.prepare(weight)
    assert package.kernel.SEEN == [("prepare", 2), ("prepare", 4)]
    for rows, knobs in ((3, (2, (1, 2))), (4, (2, (1, 2))), (5, (4, (3, 4))), (32, (4, (3, 4)))):
        package.kernel.SEEN.clear()
        x = torch.randn(rows, 64)
        torch.testing.assert_close(layer(x), package.target.reference(x, weight))
        assert [("run", *knobs)] == package.kernel.SEEN


def changed_weights_are_never_stale():
    import copy

    import rmsnorm_kernel as package

    x, weight = torch.randn(4, 64), torch.nn.Parameter(torch.randn(64))
    layer = package.prepare(weight)
    package.rmsnorm(x, weight)
    weight.data.mul_(2)  # torch keeps no track of this
    torch.testing.assert_close(package.rmsnorm(x, weight), package.target.reference(x, weight))
    with torch.no_grad():
        weight.add_(1)
    with pytest.warns(package.UnpreparedWarning) as caught:
        for module in (layer, layer, copy.deepcopy(layer)):
            torch.testing.assert_close(module(x), package.target.reference(x, weight))
    assert len(caught) == 1
    del layer, module, caught
    assert not package._operator.kept


def other_calls_fall_back_with_one_warning():
    import rmsnorm_kernel as package

    package.kernel.SEEN.clear()
    weight = torch.randn(64)
    odd = [torch.randn(33, 64), torch.randn(0, 64), torch.randn(64, 4).T, torch.randn(2, 4, 64).double()]
    odd += [torch.randn(257)[1:].view(4, 64)]
    with pytest.warns(package.FallbackWarning, match=r"x.shape\[0\] is 33") as caught:
        for x in odd:
            assert package.why_fallback(x, weight)
            assert package.rmsnorm(x, weight).equal(package.target.reference(x, weight))
    assert (len(caught), package.kernel.SEEN) == (1, [])


def it_passes_opcheck_and_compiles():
    import rmsnorm_kernel as package

    x, weight = torch.randn(4, 64), torch.randn(64)
    assert package._operator.description["reference_traces"] == "symbolic"
    torch.library.opcheck(torch.ops.rmsnorm_kernel.rmsnorm, (x, weight))
    layer = torch.compile(package.prepare(weight), fullgraph=True, backend="aot_eager")
    package.kernel.SEEN.clear()
    torch.testing.assert_close(layer(x), package.target.reference(x, weight))
    assert package.kernel.SEEN == [("run", 2, (1, 2))]


def test_a_package_needs_nothing_of_ours(tmp_path):
    log, out = write_log(tmp_path / "log.db"), tmp_path / "à part"
    result = invoke("export", "--log", log, "--out", out, "--json")
    assert (result.exit_code, json.loads(result.stdout)["package"]) == (0, "rmsnorm_kernel")
    needs = tomllib.loads((out / "pyproject.toml").read_text())["project"]["dependencies"]
    assert needs == ["torch>=2.11", "triton>=3.6"]
    as_user(
        out,
        each_range_of_shapes_gets_its_knobs,
        changed_weights_are_never_stale,
        other_calls_fall_back_with_one_warning,
        it_passes_opcheck_and_compiles,
    )


def test_an_import_that_a_package_cannot_declare_is_named(tmp_path):
    source = f"{PREPARING}\n\ndef on_hopper():\n    import json, only_on_the_gpu_host.ops, yaml\n"
    done = export_kernel(log=write_log(tmp_path / "log.db", source=source), out=tmp_path)
    needs = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["dependencies"]
    assert needs == ["PyYAML", "torch>=2.11", "triton>=3.6"]
    assert [note for note in done.notes if "pyproject.toml" in note] == [
        "It imports only_on_the_gpu_host, which no distribution here provides: add one to pyproject.toml."
    ]


WITHOUT_NUMPY = """
import sys
sys.modules["numpy"] = None
import torch
import rmsnorm_kernel as package

x, weight = torch.randn(4, 64), torch.randn(64)
assert package.prepare(weight)(x).equal(package.target.reference(x, weight))
"""


def test_a_package_loads_and_falls_back_without_numpy(tmp_path):
    export_kernel(log=write_log(tmp_path / "log.db"), out=tmp_path)
    assert "FallbackWarning" in alone(tmp_path, "-S", "-c", WITHOUT_NUMPY, interpret=False)


def inductor_takes_any_shape_and_gradients():
    import rmsnorm_kernel as package

    weight = torch.nn.Parameter(torch.randn(64))
    layer = package.prepare(weight)
    compiled = torch.compile(lambda x: layer(x + 1).sin(), fullgraph=True, dynamic=True)
    for rows in (4, 9, 50):
        x = torch.randn(rows, 64, requires_grad=True)
        outputs = compiled(x), package.target.reference(x + 1, weight).sin()
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (x, weight)) for out in outputs))
    assert [entry[0] for entry in package.kernel.SEEN] == ["prepare", "prepare", "run", "run"]
    x = torch.randn(4, 64, requires_grad=True)
    torch.library.opcheck(torch.ops.rmsnorm_kernel.rmsnorm, (x, weight))
    torch.library.opcheck(torch.ops.rmsnorm_kernel.rmsnorm_prepared, (x, weight, layer.token))


def layers_share_one_compiled_graph():
    import rmsnorm_kernel as package

    warnings.simplefilter("error", package.UnpreparedWarning)
    with torch.inference_mode():
        x, weights = torch.randn(4, 64), [torch.randn(64) for _ in range(3)]
        compiled = torch.compile(lambda layer: layer(x), fullgraph=True)
        for weight in weights:
            torch.testing.assert_close(compiled(package.prepare(weight)), package.target.reference(x, weight))
            torch.compiler.set_stance("fail_on_recompile")


@pytest.mark.slow
def test_it_works_under_inductor(tmp_path):
    export_kernel(log=write_log(tmp_path / "log.db"), out=tmp_path)
    as_user(tmp_path, inductor_takes_any_shape_and_gradients, layers_share_one_compiled_graph)


@pytest.mark.slow
def test_the_example_goes_through_run_and_export_and_passes_its_own_test(tmp_path):
    assert call("run", "--target", EXAMPLE, cwd=tmp_path)[0] == 0
    status, done = call("export", "--out", "out", cwd=tmp_path)
    assert (status, done["timed"]) == (0, False)
    assert "untimed" in done["notes"][0]
    assert "untimed" in (tmp_path / "out" / "README.md").read_text()
    site = install(tmp_path / "out", tmp_path / "site")
    assert "OK (skipped=2)" in own_test(site, "rmsnorm_kernel")
    assert "OK (skipped=3)" in own_test(site, "rmsnorm_kernel", interpret=False)
    kernel = site / "rmsnorm_kernel" / "kernel.py"
    kernel.write_text(kernel.read_text().replace("/ columns", "/ BLOCK"))
    with pytest.raises(AssertionError, match="not less than or equal to"):
        own_test(site, "rmsnorm_kernel")


RECURSIVE = KERNEL.replace(
    "    out = torch.empty_like(x)\n",
    "    if num_warps not in KNOBS['num_warps'][1:]:\n"
    "        return run(x, weight, 2)\n"
    "    out = torch.empty_like(x)\n",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "knobs"),
    [
        (PREPARING, [{"scale": 2, "tile": [1, 2]}, {}]),
        (PREPARING, [{"scale": 2}] * 2),
        (RECURSIVE, [{"num_warps": 1}, {"num_warps": 8}]),
        (RECURSIVE, [{}] * 2),
    ],
    ids=["prepare-table", "prepare-one", "plain-table", "plain-one"],
)
def test_the_file_is_a_kernel_that_can_be_exported_again(tmp_path, source, knobs):
    for folder in (tmp_path / "first", tmp_path / "second"):
        tuned = dict(zip(("rows=4 columns=64", "rows=32 columns=64"), knobs, strict=True))
        export_kernel(
            log=write_log(folder.with_suffix(".db"), source=source, tuned=tuned), out=folder, format="file"
        )
        source, knobs = (folder / "kernel.py").read_text(), [{}, {}]
        assert "\ndef prepare(weight):" in source
        assert check(TWO_SHAPES, source).failure is None


AWKWARD = """
import torch
SHAPES = CHECK_SHAPES = [{"n": 3, "flag": True}, {"n": 10, "flag": True}, {"n": 4, "flag": False}]

def make_inputs(n, flag):
    sizes = {"a.b": torch.randn(n, 4), "lambda": 0.5, "torch": torch.arange(int(torch.tensor(n)))}
    return sizes | {"state": flag, "mode": "it's", "bias": None if flag else torch.ones(4), "n": n}

def reference(**inputs):
    x = inputs["a.b"]
    return x, x.repeat(2, 1).T * float(x.sum()), inputs["torch"][x[:, 0] > 0]
"""
ALIASING = """
import torch
def run(x, scale, ids, flag, mode, bias, n):
    return x, x.repeat(2, 1).T * float(x.sum()), ids[x[:, 0] > 0]
"""


def awkward_inputs_and_outputs_work():
    import importlib
    from pathlib import Path

    package = importlib.import_module(next(Path().glob("*_kernel")).name)
    operator = getattr(getattr(torch.ops, package.__name__), package._operator.name)
    for n, flag in ((5, True), (4, False), (50, True)):
        inputs = package.target.make_inputs(n, flag)
        assert (package.why_fallback(*inputs.values()) is None) == (n < 50)
        torch.testing.assert_close(package.prepare()(*inputs.values()), package.target.reference(**inputs))
        torch.library.opcheck(operator, tuple(inputs.values()))


@pytest.mark.slow
def test_odd_names_scalars_and_a_reference_that_needs_values(tmp_path):
    shapes = ("n=3 flag=True", "n=10 flag=True", "n=4 flag=False")
    log = write_log(tmp_path / "log.db", Target(name=f'{HOSTILE}\n"""', source=AWKWARD), ALIASING, {}, shapes)
    export_kernel(log=log, out=tmp_path / "out")
    as_user(install(tmp_path / "out", tmp_path / "site"), awkward_inputs_and_outputs_work)


def results_outlive_the_next_call():
    import rmsnorm_kernel as package

    x, weight = torch.randn(3, 24), torch.randn(24)
    layer = package.prepare(weight)
    first = layer(x)
    layer(-x)
    torch.testing.assert_close(first, package.target.reference(x, weight))


@pytest.mark.slow
def test_a_kernel_that_reuses_its_output_buffer_is_copied_from(tmp_path):
    source = PREPARING + "prepare = lambda w: (w, w.new_empty(3, 24))\nKNOBS = {}\n"
    source += "run = lambda state, x: state[1].copy_(launch(x, state[0]))\n"
    export_kernel(log=write_log(tmp_path / "log.db", source=source, tuned={}), out=tmp_path)
    as_user(tmp_path, results_outlive_the_next_call)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("import harness.files", "imports harness"),
        ("make_inputs = lambda rows, columns: usual(rows, columns) | {'options': {}}", "which is a dict"),
        ("make_inputs = lambda rows, columns: usual(rows, columns) | {str(rows): 0}", "the same inputs"),
    ],
)
def test_a_target_that_can_make_no_operator_is_refused(tmp_path, line, cause):
    source = f"{TWO_SHAPES.source}usual, reference = make_inputs, lambda x, **_: x + 1\n{line}\n"
    with pytest.raises(InputError, match=cause):
        export_kernel(
            log=write_log(tmp_path / "log.db", Target(name="odd", source=source)), out=tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def the_reference_leaves_the_inputs_alone():
    import rmsnorm_kernel as package

    operator, weight = torch.ops.rmsnorm_kernel.rmsnorm, torch.randn(24)
    assert package._operator.description["reference_traces"] == "fixed"
    torch.library.opcheck(operator, (torch.randn(5, 24), weight))


@pytest.mark.slow
def test_a_reference_that_writes_to_its_input_and_needs_plain_sizes(tmp_path):
    source = f"{TWO_SHAPES.source}pure = reference\n"
    source += "reference = lambda x, weight: x.copy_(pure(x, weight)) * len({x.shape[0]})\n"
    export_kernel(
        log=write_log(tmp_path / "log.db", Target(name="rmsnorm", source=source), tuned={}), out=tmp_path
    )
    as_user(tmp_path, the_reference_leaves_the_inputs_alone)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["kernelbench", "gpumode", "solution"])
def test_an_answer_for_another_harness_is_right_when_read_back(tmp_path, format):
    (name,) = export_kernel(log=write_log(tmp_path / "log.db"), out=tmp_path, format=format).files
    assert "(3, 4)" in (tmp_path / name).read_text()
    assert check(TWO_SHAPES, read_kernel(tmp_path / name, TWO_SHAPES)).failure is None


def the_cuda_kernel_compiles_with_its_own_launcher():
    import rmsnorm_kernel as package

    launches, x, weight = [], torch.randn(32, 64), torch.randn(64)
    assert "the kernel is for sm_90" in package.why_fallback(x, weight)
    sys.modules["bundled_cuda_launcher"]._launch = lambda binary, launch, _: launches.append((binary, launch))
    torch.cuda.get_device_capability, torch.cuda.current_device = lambda *_: (9, 0), lambda: 0
    torch.Tensor.is_cuda = True
    package.kernel.run(package.kernel.prepare(weight), x)
    ((binary, launch),) = launches
    assert (binary.cubin.read_bytes()[:4], launch.block[0]) == (b"\x7fELF", 512)


@pytest.mark.slow
def test_a_cuda_kernel_brings_its_launcher(tmp_path):
    source = (EXAMPLE / "kernels" / "in_cuda.py").read_text()
    tuned = {"rows=4 columns=64": {"THREADS": 128}, "rows=32 columns=64": {"THREADS": 512}}
    export_kernel(log=write_log(tmp_path / "log.db", source=source, tuned=tuned), out=tmp_path)
    assert "cuda-bindings" in (tmp_path / "pyproject.toml").read_text()
    as_user(tmp_path, the_cuda_kernel_compiles_with_its_own_launcher)


def stored_weights_are_viewed_and_still_watched():
    import rmsnorm_kernel as package

    warnings.simplefilter("error", package.FallbackWarning)
    x, stored = torch.randn(4, 64), torch.randn(4, 16)
    expected, layer = package.target.reference(x, stored.flatten()), package.prepare(stored)
    assert package.why_fallback(x, stored) is None
    for out in (layer(x), torch.compile(package.rmsnorm, fullgraph=True, backend="aot_eager")(x, stored)):
        torch.testing.assert_close(out, expected)
    stored.mul_(2)
    with pytest.warns(package.UnpreparedWarning):
        torch.testing.assert_close(layer(x), 2 * expected)


def test_constants_are_taken_in_the_shape_in_which_they_are_stored(tmp_path):
    viewing = TWO_SHAPES.model_copy(
        update={"source": TWO_SHAPES.source + "VIEWS = {'weight': torch.flatten}"}
    )
    export_kernel(log=write_log(tmp_path / "log.db", viewing), out=tmp_path)
    as_user(tmp_path, stored_weights_are_viewed_and_still_watched)


def the_expert_layer_knows_its_range():
    import mxfp4_moe_kernel as package
    from mxfp4_moe_kernel.operators import _layout

    def objection(**sizes):
        with torch.device("meta"):
            inputs = package.target.make_inputs(**sizes)
        assert package.mxfp4_moe(*inputs.values()).shape == inputs["x"].shape
        return package._operator.guards.objection({name: _layout(value) for name, value in inputs.items()})

    assert objection(tokens=777) is objection(tokens=8192, experts=32, inter=1440) is None
    assert "8193" in objection(tokens=8193)
    inputs = package.target.make_inputs(**package.target.CHECK_SHAPES[3])
    with pytest.warns(package.FallbackWarning, match="bfloat16"):
        out = package.mxfp4_moe(*inputs.values())
    assert package.target.compare(out, package.target.reference(**inputs)) < 1e-2


@pytest.mark.slow
def test_the_real_log_is_exported(tmp_path):
    done = export_kernel(log=REAL_LOG, out=tmp_path / "out")
    assert (done.candidate, round(done.score_us, 1)) == ("1897f864-c4", 412.4)
    assert "logged times do not apply" in done.notes[-1]
    site = install(tmp_path / "out", tmp_path / "site")
    as_user(site, the_expert_layer_knows_its_range)
    assert "OK (skipped=3)" in own_test(site, "mxfp4_moe_kernel")
