"""What passes between the harness and its child processes."""

from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from harness.evidence import Record

TASK_FILE, MESSAGES_FILE, OUTPUT_FILE = "task.pickle", "messages.jsonl", "output.txt"
MOST_OUTPUT = 2**26

Overrun = Literal["timeout", "memory", "output"]
Role = Literal["plain", "tool", "kernel", "referee"]
"""A tool's process stays root. A kernel's has started CUDA beforehand. A referee's takes task after task."""


class Order(Record):
    folder: Path
    timeout: float
    memory_bytes: int
    token: str
    """Begins each of the child's messages, so that a kernel cannot simply add its own."""
    role: Role = "plain"
    subject: str = ""
    """A referee takes only tasks that have the subject of its first."""


class Message(Record):
    """One line from a child. It is JSON, never pickle, as a kernel could have written it."""

    kind: Literal["step", "result", "failure", "input_error", "machine_error", "done"]
    body: JsonValue = None
