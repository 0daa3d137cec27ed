"""Whole runs with no GPU, on real Ray. Every model reply here is scripted."""

import json
import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from support import (
    EXAMPLE,
    KERNEL,
    MISSPELT,
    WRONG,
    before_launch,
    call,
    command,
    invoke,
    is_alive,
    wait_until,
)

PLAN = """Two ideas.
{"edits": [
{"op": "insert", "id": "first", "intent": "Use more warps.", "predicted_gain": 2, "confidence": 0.9},
{"op": "insert", "id": "second", "intent": "Use fewer.", "predicted_gain": 1.1, "confidence": 0.5}]}"""
FINDING = """{"cites": ["over the tolerance"], "finding": "It divides by BLOCK, not by columns.",
"followed_idea": true, "try_again": true}"""


def block(source):
    return f"Here you are.\n```python\n{source}\n```"


def replace(source, old, new):
    """An edit to the one line of `source` that holds `old`."""
    (line,) = [line for line in source.splitlines() if old in line]
    return f"<<<<<<< SEARCH\n{line}\n=======\n{line.replace(old, new)}\n>>>>>>> REPLACE\n"


def pending(log):
    return json.loads(invoke("pending", "--log", log, "--json").stdout)


def reply(log, request, text):
    (file := log.with_suffix(".md")).write_text(text)
    return invoke("reply", request["id"], file, "--log", log)


@pytest.mark.slow
def test_with_no_model_and_no_gpu_a_run_verifies_and_says_what_it_did_not_measure(tmp_path):
    (tmp_path / "harness.py").write_text("raise SystemExit('the user has a harness.py too')")
    done = subprocess.run(command("run", "--target", EXAMPLE), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "the tuner alone" in done.stderr
    assert "\x1b" not in done.stderr + done.stdout
    assert "right on 2 small shapes under Triton's interpreter" in done.stdout
    assert "Not measured, for want of a GPU" in done.stdout
    _, shown = call("show", cwd=tmp_path)
    assert (shown["status"], shown["best"]) == ("finished", None)
    (seed,) = shown["candidates"]
    assert (seed["verdict"], seed["score_us"]) == ("passed", None)
    assert (
        invoke("show", "--log", tmp_path / "kernel-search.db", "--candidate", seed["id"], "--source").stdout
        == KERNEL
    )
    status, replayed = call("replay", seed["id"], cwd=tmp_path)
    assert (status, replayed["logged_verdict"], replayed["ratios"]) == (0, "passed", {})


@pytest.mark.parametrize("runs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_model_repairs_its_kernels_from_the_feedback(tmp_path, server, runs):
    (config := tmp_path / "config.yaml").write_text(
        "lanes: 1\nprices: {openai/scripted: {input: 2, output: 10}}"
    )
    sees_no_key = "    import os; assert 'OPENAI_API_KEY' not in os.environ"
    mend = replace(WRONG, "/ BLOCK", "/ columns") + replace(WRONG, "    out = ", f"{sees_no_key}\n    out = ")
    prune = '{"edits": [{"op": "prune", "id": "second", "reason": "pointless"}]}'
    server.script += [PLAN, "I would rather not.", block(MISSPELT), block(WRONG), 401]
    log = tmp_path / "log.db"

    status, run = call(
        "run", "--target", EXAMPLE, "--model", "openai/scripted", "--config", config, "--log", log
    )
    assert (status, run["status"]) == (3, "waiting")
    assert "401" in run["reasons"][0]
    assert b"sk-not-a-real-key" not in log.read_bytes()

    server.script += [500, FINDING, block(KERNEL), mend, prune, '{"edits": []}']
    status, run = call("resume", "--log", log)
    assert (status, run["status"], server.script) == (0, "finished", [])
    assert [c["verdict"] for c in run["candidates"]] == ["passed", "rejected", "rejected", "passed"]
    assert [c["parent"] for c in run["candidates"][1:]] == [c["id"] for c in run["candidates"][:-1]]
    assert [idea["status"] for idea in run["ideas"]] == ["closed", "pruned"]
    assert run["failures"] == {"compile": 1, "wrong_output": 1}
    assert (run["tokens"], run["dollars"]) == (9 * 1100, pytest.approx(9 * 0.003))

    assert {request["model"] for request in server.requests} == {"scripted"}
    prompts = [request["messages"][0]["content"] for request in server.requests]
    assert "no code block" in prompts[2]
    assert "You are the coder" in prompts[3]
    assert "no attribute 'inverse_sqrt'" in prompts[3]
    assert prompts[4] == prompts[5] == prompts[6]
    assert "over the tolerance" in prompts[4]
    assert all("<card " in prompt for prompt in prompts[3:5])
    assert "It divides by BLOCK" in prompts[7]
    assert "is the same as" in prompts[8]
    assert "You predicted 2x" in prompts[9]
    if runs == 1:
        return

    # A second run starts from the first one's kernel, checks nothing twice, and is told what mended what.
    server.script += [PLAN, block(WRONG), 401]
    arguments = command("run", "--target", EXAMPLE, "--model", "openai/scripted", "--config", config)
    second = subprocess.run([*arguments, "--log", log], capture_output=True, text=True)
    assert f"(as {run['candidates'][-1]['id']}) passed" in second.stderr
    assert second.stderr.count("(as found for") == 3
    assert "What mended a like failure" in server.requests[-1]["messages"][0]["content"]


@pytest.mark.slow
def test_an_agent_answers_through_the_log_and_the_log_is_the_whole_run(tmp_path):
    shutil.copy(EXAMPLE / "target.py", target := tmp_path / "mine.py")
    first = tmp_path / "first.db"
    options = ("--model", "agent", "--wait-for-gpu", "--max-candidates", 1)
    assert call("run", "--target", target, *options, "--log", first)[0] == 3
    target.unlink()
    log = first.rename(tmp_path / "moved.db")

    (request,) = pending(log)
    assert request["role"] == "planner"
    assert reply(log, request, " \n").exit_code == 2
    assert "still open: there is no complete" in reply(log, request, PLAN[:-5]).stderr
    assert reply(log, {"id": request["id"] + "9"}, PLAN).exit_code == 2
    assert reply(log, request, PLAN).exit_code == 0
    assert "already" in reply(log, request, PLAN).stderr

    assert call("resume", "--log", log)[0] == 3
    assert [request["topic"] for request in pending(log)] == ["attempt 1 at first"]
    assert call("resume", "--log", log, "--max-candidates", 2)[0] == 3
    one, two = pending(log)
    assert "Use fewer." in two["prompt"]

    reply(log, two, block(KERNEL))
    status, run = call("resume", "--log", log)
    assert (status, run["best"], pending(log)) == (3, None, [one])
    assert [candidate["verdict"] for candidate in run["candidates"]] == ["passed"]
    assert any("needs measuring" in reason for reason in run["reasons"])


@pytest.mark.slow
def test_junk_from_a_model_is_retried_a_bounded_number_of_times(tmp_path, server):
    shutil.copy(EXAMPLE / "target.py", target := tmp_path / "mine.py")
    server.script += ["junk"] * 4
    _, run = call("run", "--target", target, "--log", tmp_path / "log.db")
    assert (run["status"], run["reasons"]) == ("finished", ["the planner has no usable ideas left"])
    assert len(server.requests) == 3


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_a_stopped_driver_leaves_no_process_and_can_be_resumed(tmp_path, ending):
    log, began, gate = tmp_path / "log.db", tmp_path / "began", tmp_path / "gate"
    wait = f"import os, time; open({str(began)!r}, 'w'); os.path.exists({str(gate)!r}) or time.sleep(100)"
    (kernel := tmp_path / "slow.py").write_text(before_launch(wait))
    arguments = command("run", "--target", EXAMPLE, "--from", kernel, "--log", log, "--json")
    with psutil.Popen(arguments, stdout=subprocess.PIPE, process_group=0) as driver:
        while not began.exists():
            assert driver.poll() is None
            time.sleep(0.1)
        assert call("show", "--log", log)[1]["status"] == "running"
        assert "being driven" in call("resume", "--log", log)[1]["error"]
        family = driver.children(recursive=True)
        driver.send_signal(ending)
        if ending == signal.SIGTERM:
            os.killpg(driver.pid, ending)  # As `timeout` does, which reaches Ray's processes too.
        if ending != signal.SIGKILL:
            assert json.load(driver.stdout)["reasons"] == ["it was interrupted"]
            assert driver.wait() == 130

    wait_until(lambda: not any(map(is_alive, family)), 30)
    assert call("show", "--log", log)[1]["status"] == "waiting"
    gate.touch()
    status, run = call("resume", "--log", log)
    assert (status, [candidate["verdict"] for candidate in run["candidates"]]) == (0, ["passed"])


@pytest.mark.slow
def test_the_time_limit_stops_a_step_that_is_under_way(tmp_path):
    (kernel := tmp_path / "slow.py").write_text(before_launch("import time; time.sleep(100)"))
    status, run = call("run", "--target", EXAMPLE, "--from", kernel, "--max-minutes", 0.2, cwd=tmp_path)
    assert (status, run["status"], run["reasons"]) == (3, "finished", ["the limit of 0.2 minutes is reached"])
    assert [candidate["verdict"] for candidate in run["candidates"]] == ["unverified"]
