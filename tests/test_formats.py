"""Other people's tasks and answers, from their files to a verdict."""

import json
import shutil
import struct
from functools import cache

import pytest
import torch
from support import KERNEL, RMSNORM, call, edit, invoke, load

from harness import ROOT
from harness.check import check
from harness.errors import InputError
from harness.formats import FORMATS, python, read_kernel, write_answer
from harness.formats.gpumode import TRIMUL_WEIGHTS
from harness.target import Target, locate_target, read_target
from kernel_search.export.imports import self_contained

SAMPLES = ROOT / "tests" / "fixtures" / "formats"
TASKS = {
    "kernelbench": ("kernelbench/problem.py", "kernelbench/answer.py"),
    "gpumode": ("gpumode/axpy", "gpumode/axpy/submission.py"),
    "solution": ("definition", "definition/solution.json"),
}
MISTAKES = {
    "kernelbench": ("tl.maximum(value, 0)", "value"),
    "gpumode": ("alpha * tl.load", "2 * tl.load"),
    "solution": ("scale * tl.load", "tl.load"),
}
RELU = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.relu()

rows = 40

def get_inputs():
    return [torch.rand(rows, rows)]

def get_init_inputs():
    return []
"""
COPY = """
import torch, triton, triton.language as tl

@triton.jit
def copy(x, out, count):
    at = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(out + at, tl.load(x + at, at < count), at < count)

class ModelNew(Model):
    def forward(self, x):
        copy[(triton.cdiv(x.numel(), 4096),)](x, out := torch.empty_like(x), x.numel())
        return out
"""


def read(path):
    return read_target(locate_target(str(path)))


@cache
def sample(format):
    task, answer = TASKS[format]
    target = read(SAMPLES / task)
    return target, read_kernel(SAMPLES / answer, target)


def saved(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def change(path, old, new):
    saved(path, edit(path.read_text(encoding="utf-8"), old, new))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "mes tâches")


@pytest.mark.parametrize(
    "format", [pytest.param("kernelbench", marks=pytest.mark.slow), "gpumode", "solution"]
)
def test_an_answer_passes_on_a_task_that_is_too_big_for_this_machine(format):
    evidence = check(*sample(format))
    assert evidence.verdict == "passed", evidence.failure


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_wrong_answer_is_rejected(format):
    target, kernel = sample(format)
    assert check(target, edit(kernel, *MISTAKES[format])).failure.kind == "wrong_output"


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_written_answer_is_read_back_and_passes(format, tmp_path):
    for target, kernel in (sample(format), (RMSNORM, KERNEL)):
        name, text = write_answer(format, target, kernel)
        evidence = check(target, read_kernel(saved(tmp_path / name, text), target))
        assert evidence.verdict == "passed", evidence.failure


@pytest.mark.slow
def test_a_run_starts_from_an_answer_and_its_log_needs_no_file(folder, tmp_path):
    task, log = folder / "gpumode" / "axpy", tmp_path / "log.db"
    status, summary = call("run", "--target", task, "--from", task / "submission.py", "--log", log)
    assert status == 0
    shutil.rmtree(folder)
    assert call("replay", summary["candidates"][0]["id"], "--log", log)[0] == 0


@pytest.mark.slow
def test_a_batch_takes_tasks_and_knows_them_again(folder, tmp_path):
    listing = saved(folder / "tasks.txt", "kernelbench/problem.py\ndefinition\n")
    arguments = "batch", listing, "--model", "agent", "--log", tmp_path / "log.db"
    first, second = ([(row["target"], row["run"]) for row in call(*arguments)[1]["targets"]] for _ in "12")
    assert [name for name, run in first if run] == ["problem", "gate_h64"]
    assert second == first


@pytest.mark.slow
def test_relu_is_not_passed_for_copying_its_positive_inputs(tmp_path):
    arguments = "check", "--json", "--target", saved(tmp_path / "relu.py", RELU)
    assert invoke(*arguments, saved(tmp_path / "copy.py", COPY)).exit_code == 1
    right = edit(COPY, "tl.load(x + at, at < count)", "tl.maximum(tl.load(x + at, at < count), 0)")
    assert invoke(*arguments, saved(tmp_path / "right.py", right)).exit_code == 0


@pytest.mark.slow
def test_cpp_answers_are_unverified_without_a_gpu(folder):
    answer = """
import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("relu", "torch::Tensor relu(torch::Tensor x);", "", functions=["relu"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.relu(x)
"""
    target = read(saved(folder / "relu.py", RELU))
    assert check(target, read_kernel(saved(folder / "inline.py", answer), target)).verdict == "unverified"
    target = sample("solution")[0]
    assert check(target, read_kernel(cpp_solution(folder), target)).verdict == "unverified"


def test_a_problem_that_cannot_be_shrunk_is_unverified(tmp_path):
    target = read(saved(tmp_path / "huge.py", edit(RELU, "rows, rows", "2**20, 2**20")))
    evidence = check(target, read_kernel(saved(tmp_path / "copy.py", COPY), target))
    assert evidence.verdict == "unverified"
    assert "no shape is small enough" in evidence.failure.message


def test_a_problem_is_shrunk_with_its_weights_and_the_sizes_that_follow():
    target = load(sample("kernelbench")[0].source)
    assert target.SHAPES == [{"batch_size": 65536, "in_features": 65536, "out_features": 49152}]
    assert list(target.SHAPES[0]) == ["batch_size", "in_features", "out_features"]
    inputs = target.make_inputs(**target.CHECK_SHAPES[0])
    shapes = [(name, *value.shape) for name, value in inputs.items()]
    assert shapes == [("x", 128, 128), ("linear_weight", 192, 128), ("shift", 1, 192)]
    x, weight, shift = inputs.values()
    torch.testing.assert_close(target.reference(**inputs), (x @ weight.T + shift).relu())
    assert "mm" in target.LIBRARY_CALLS


def test_a_size_that_the_model_reads_stays_and_structure_is_not_varied(tmp_path):
    problem = edit(RELU, "rows = 40", "rows, columns = 2048, 2048")
    problem = edit(problem, "torch.rand(rows, rows)", "torch.rand(rows, columns).triu()")
    problem = edit(problem, "x.relu()", "x.view(-1, columns) @ x.T")
    target = load(read(saved(tmp_path / "p.py", problem)).source)
    assert list(target.CHECK_SHAPES[0]) == ["rows"]
    assert (target.UNVARIED, target.LIBRARY_CALLS) == (["x"], [])


def test_a_written_model_has_the_weights_of_the_seed_and_follows_their_changes():
    kernel = "def prepare(w, shift):\n    return w.T.clone(), shift\n"
    kernel += "def run(state, x):\n    return (x @ state[0] + state[1]).relu()\n"
    answer, models = load(write_answer("kernelbench", sample("kernelbench")[0], kernel)[1]), []
    for make in (answer.ModelNew, load((SAMPLES / "kernelbench" / "problem.py").read_text()).Model):
        torch.manual_seed(42)
        models.append(make(5, 7, (1, 7)).requires_grad_(False))
    x = torch.randn(3, 5)
    for _ in range(2):
        torch.testing.assert_close(*(model(x) for model in models))
        for model in models:
            model.linear.weight.mul_(2)


def test_a_written_model_has_no_prose_that_kernelbench_would_take_for_code(folder):
    change(problem := folder / "kernelbench" / "problem.py", "A linear layer", "The forward pass of a layer")
    kernel = 'def run(x, w, shift):\n    """All except the shift."""\n    return x  # kept\n'
    text = write_answer("kernelbench", read(problem), kernel)[1]
    assert [word in text for word in ("pass", "except", "# kept")] == [False, False, True]


def test_a_task_has_real_booleans_and_only_its_small_tests():
    target = sample("gpumode")[0]
    assert (target.name, target.contract) == ("axpy", "Write alpha * x + y into the output.\n")
    assert python.constant(target.source, "CHECK_SHAPES") == [
        {"size": 100, "negate": False},
        {"size": 300, "negate": True},
    ]


def test_a_buffer_that_the_reference_ignores_is_copied_for_a_submission(folder):
    reference = folder / "gpumode" / "axpy" / "reference.py"
    change(reference, "torch.empty(size", "torch.ones(size")
    change(reference, "output[...] =", "output =")
    assert python.constant(read(reference.parent).source, "ORIGIN")["copies"] == {"output": "output.clone()"}


def test_a_kernel_for_trimuls_inputs_is_written_for_its_data():
    names = ["x", "mask", *(key.replace(".", "_") for key in TRIMUL_WEIGHTS)]
    target = Target(name="trimul", source=f"SHAPES = [{{}}]\nmake_inputs = lambda: dict.fromkeys({names})")
    name, text = write_answer("gpumode", target, "def run(*inputs):\n    return inputs")
    data = "x", "mask", {key: key for key in sorted(TRIMUL_WEIGHTS)}, {"dim": 1, "hidden_dim": 1}
    assert (name, load(text).custom_kernel(data)) == ("submission.py", ("x", "mask", *TRIMUL_WEIGHTS))


def test_a_written_solution_prepares_the_constants_on_every_call():
    kernel = "import triton\nprepare = lambda weight: -weight\nrun = lambda state, x: (state, x)"
    solution = json.loads(write_answer("solution", RMSNORM, kernel)[1])
    assert (solution["definition"], solution["spec"]["dependencies"]) == ("rmsnorm", ["triton>=3.6"])
    entry = getattr(load(solution["sources"][0]["content"]), solution["spec"]["entry_point"].split("::")[1])
    assert [entry(1, 2), entry(1, 3)] == [(-2, 1), (-3, 1)]


def test_a_written_solution_declares_what_the_modules_that_it_carries_import():
    spec = json.loads(write_answer("solution", *sample("solution"))[1])["spec"]
    assert (spec["language"], spec["languages"]) == ("triton", ["triton"])
    assert spec["dependencies"] == ["torch>=2.11", "triton>=3.6"]


def test_a_written_solution_declares_what_its_cuda_launcher_needs():
    kernel = self_contained("from harness import cuda\nrun = None")
    spec = json.loads(write_answer("solution", RMSNORM, kernel)[1])["spec"]
    assert {"cuda-bindings>=12.9", "cuda-pathfinder>=1.3"} < set(spec["dependencies"])


def test_a_written_solution_names_an_import_that_is_not_installed_here():
    spec = json.loads(write_answer("solution", RMSNORM, "import only_on_the_gpu_host\nrun = None")[1])["spec"]
    assert spec["dependencies"] == ["only_on_the_gpu_host"]


def test_a_format_that_is_not_the_tasks_is_refused():
    target, kernel = sample("gpumode")
    with pytest.raises(InputError, match="axpy: that is a GPU MODE task"):
        write_answer("kernelbench", target, kernel)
    with pytest.raises(InputError, match="axpy: that is a GPU MODE task"):
        read_kernel(SAMPLES / "definition" / "solution.json", target)


@pytest.mark.parametrize("format", FORMATS)
def test_a_translated_answer_is_a_native_kernel(format, tmp_path):
    target, kernel = sample(format)
    assert read_kernel(saved(tmp_path / "shown.py", kernel), target) == kernel


@pytest.mark.parametrize("format", FORMATS)
def test_files_are_read_as_windows_saves_them(format, folder):
    for path in filter(lambda path: path.is_file() and path.suffix != ".pyc", folder.rglob("*")):
        text = path.read_text(encoding="utf-8")
        text = text.replace("\n", "\n\n") if path.suffix == ".jsonl" else text
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    target = read(folder / TASKS[format][0])
    assert (target, read_kernel(folder / TASKS[format][1], target)) == sample(format)


def test_sorting_a_definitions_keys_does_not_swap_its_inputs(folder):
    path = folder / "definition" / "definition.json"
    saved(path, json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert list(load(read(path).source).make_inputs(rows=3)) == ["x", "scale"]


def trace_set(folder, inputs, rows=3):
    """The sample definition in FlashInfer's layout."""
    (definitions := folder / "definitions" / "activation").mkdir(parents=True)
    (workloads := folder / "workloads" / "activation").mkdir(parents=True)
    inputs = {"scale": {"type": "scalar", "value": 2}} | inputs
    trace = {"definition": "gate_h64", "workload": {"uuid": "a", "axes": {"rows": rows}, "inputs": inputs}}
    saved(workloads / "gate.jsonl", f"{json.dumps(trace)}\n{json.dumps(trace | {'definition': 'other'})}")
    return shutil.copy(folder / "definition" / "definition.json", definitions / "gate.json")


def test_recorded_inputs_travel_in_the_target(folder):
    path = trace_set(folder, {"x": {"type": "safetensors", "path": "./blob/x.st", "tensor_key": "k"}})
    with pytest.raises(InputError, match=r"needs \./blob/x\.st"):
        read(path)
    x = torch.randn(3, 64)
    header = json.dumps({"k": {"dtype": "F32", "shape": [3, 64], "data_offsets": [4, 772]}}).encode()
    (folder / "blob").mkdir()
    (folder / "blob" / "x.st").write_bytes(
        struct.pack("<Q", len(header)) + header + b"skip" + bytes(x.numpy())
    )
    target = load(read(path).source)
    assert target.make_inputs(rows=3)["x"].equal(x)
    assert "x" in target.UNVARIED


def test_each_harness_has_its_own_tolerance_and_variable_axes_shrink(folder):
    flashinfer, sol = load(read(trace_set(folder, {}, 2**30)).source), load(sample("solution")[0].source)
    assert flashinfer.CHECK_SHAPES == [{"rows": 512}]
    expected = torch.ones(200)
    one_off = expected.index_fill(0, torch.tensor(0), 2)
    for actual in (expected + 0.015, one_off):
        assert sol.compare(actual, expected) <= sol.TOLERANCE < flashinfer.compare(actual, expected)
    assert sol.compare(expected / 500, expected / 1000) > sol.TOLERANCE
    with pytest.raises(AssertionError, match="not finite"):
        sol.compare(one_off.masked_fill(one_off == 2, torch.nan), expected)


def test_custom_inputs_and_the_tolerance_of_each_workload(folder):
    definition = json.loads((path := folder / "definition" / "definition.json").read_text())
    definition["custom_inputs_entrypoint"] = "make_inputs"
    definition["reference"] += "def make_inputs(axes, device):\n"
    definition["reference"] += "    return {'x': torch.ones(axes['rows'], 2 * axes['half']), 'scale': 7}\n"
    inputs = {"x": {"type": "custom"}, "scale": {"type": "custom"}}
    lines = [{"axes": {"rows": n}, "inputs": inputs, "tolerance": {"max_atol": n / 10}} for n in (2, 5)]
    saved(path.with_name("workload.jsonl"), "\n".join(map(json.dumps, lines)))
    target = load(read(saved(path, json.dumps(definition))).source)
    outputs = [target.reference(**target.make_inputs(rows=rows)) for rows in (2, 5)]
    assert outputs[0].equal(torch.full((2, 32), 7.0))
    assert [target.compare(output + 0.4, output) <= 1 for output in outputs] == [False, True]


def cpp_solution(folder):
    saved(folder / "gate.cu", '#include "include/gate.h"\n// device')
    sources = [
        {"path": "main.cpp", "content": '#include <vector>\n#include "include/gate.h"\n// host'},
        {"path": "include/gate.h", "content": '#include "gate.h"\n// header'},
        {"path": "gate.cu"},
    ]
    solution = {"spec": {"languages": ["cuda_cpp"], "entry_point": "main.cpp::run"}, "sources": sources}
    return saved(folder / "cpp.json", json.dumps(solution))


def test_a_cpp_solution_brings_its_headers_and_the_files_beside_it(folder):
    kernel = read_kernel(cpp_solution(folder), sample("solution")[0])
    assert python.constant(kernel, "CPP").split() == ["#include", "<vector>", "//", "header", "//", "host"]
    assert python.constant(kernel, "CUDA").split() == ["//", "header", "//", "device"]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("kernelbench/problem.py", "def get_inputs", "def inputs", "does not define get_inputs"),
        ("kernelbench/problem.py", "import torch\n", "import absent\n", "No module named 'absent'"),
        ("kernelbench/problem.py", "self.linear(x)", "self.linear(x[:, 1:])", "Model.forward failed"),
        ("kernelbench/problem.py", "torch.relu(", "nn.Dropout()(", "Model.forward is random"),
        ("gpumode/axpy/task.yml", "lang:", "multi_gpu: true\nlang:", "needs several GPUs"),
        ("gpumode/axpy/task.yml", "../utils.py", "utils.py", "cannot read .*utils.py"),
        ("gpumode/axpy/task.yml", "benchmarks:", "others:", "benchmarks: Field required"),
        ("gpumode/axpy/task.yml", '"py"', "[" * 10**5, "limit of 32 levels"),
        ("gpumode/axpy/task.yml", '"py"', "&a [*a]", "limit of 50000 values"),
        ("gpumode/axpy/reference.py", 'x, {"y"', 'x, {"z": object(), "y"', "holds an instance of object"),
        ("gpumode/axpy/reference.py", "def ref_kernel", "def kernel", "does not define ref_kernel"),
        ("definition/definition.json", '"activation"', '"sampling"', "samples at random"),
        ("definition/definition.json", '"activation"', "[" * 10**6, "limit of 32 levels"),
        ("definition/definition.json", '"half": {', '"other": {', "'half', which is not an axis"),
        ("definition/definition.json", "width // 2", "9**9**9**9", "'half' is not arithmetic"),
        ("definition/definition.json", '{\n  "name"', '// mine\n{"name"', "not valid JSON"),
        ("definition/definition.json", "def run", "def walk", "defines run"),
        ("definition/workload.jsonl", '"rows": 3', '"row": 3', "line 2 of .* no value for the axis 'rows'"),
        ("definition/workload.jsonl", '"b"', "b", "line 2 of .* not valid JSON"),
        ("definition/workload.jsonl", "\n", "\n{}" * 200, "limit of 256 workloads"),
        ("definition/solution.json", "main.py::run", "other.py::run", "not among its sources"),
        ("definition/solution.json", "main.py::run", "main.py::walk", "does not define"),
        ("definition/solution.json", '"kernel.py"', '"../kernel.py"', "must be a relative path"),
    ],
    ids=lambda value: value[-24:],
)
def test_what_cannot_be_used_is_refused_with_the_cause(folder, file, old, new, cause):
    change(folder / file, old, new)
    task, answer = next(files for files in TASKS.values() if files[0].split("/")[0] == file.split("/")[0])
    with pytest.raises(InputError, match=cause):
        read_kernel(folder / answer, read(folder / task))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("definition/workload.jsonl", "give their definition"),
        ("definition/solution.json", "give its definition"),
        ("kernelbench", "holds none of target.py"),
    ],
)
def test_the_wrong_file_is_named_for_what_it_is(file, cause):
    with pytest.raises(InputError, match=cause):
        read(SAMPLES / file)
