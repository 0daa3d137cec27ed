"""Editing Python source without running it."""

import pytest
from support import load

from harness.formats import python


def test_a_name_is_set_aside_only_where_it_means_the_global():
    source = """from math import floor as prepare  # é
class Runner:
    def run(self, run):
        return run + 1
def run(x): return "run", Runner().run(run=prepare(x))
result = run(1.5)
"""
    renamed = python.set_aside(source, ["run", "prepare"])
    assert load(renamed).result == ("run", 2)
    assert python.defined(renamed) == {"their_prepare", "Runner", "their_run", "result"}
    assert "# é" in renamed


@pytest.mark.parametrize(
    "body",
    [
        '\n    """prose\n    é"""\n    return "value"',
        '\n    ("prose"\n     "prose")  # why\n    return "value"',
        ' "prose"; return "value"',
        '\n    class Empty:\n        "prose"\n        "prose"\n    return (lambda: "value")()',
        '\n    é = "value"; "prose"\n    return é',
    ],
)
def test_code_means_the_same_without_its_docstrings(body):
    source = python.without_docstrings(f'"prose"\ndef f():{body}\n')
    assert ("prose" in source, load(source).f()) == (False, "value")


@pytest.mark.parametrize("text", ['a """ b', "a ''' \"\"\" b", "ends \\", 'ends "', "\\n\n\r\0 é", ""])
def test_any_text_stays_text_in_generated_code(text):
    assert python.constant(f"TEXT = {python.quoted(text)}", "TEXT") == text
    assert python.identifiers([text, "class", "0.weight"])[0].isidentifier()
