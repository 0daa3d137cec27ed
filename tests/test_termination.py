"""SIGTERM, sent to real processes."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, signal
from kernel_search.blocking import block_on
from kernel_search.termination import sigterm_handler_kept, sigterm_interrupts

async def work():
    with sigterm_handler_kept():
        signal.signal(signal.SIGTERM, lambda *_: exit("the library's handler ran"))
    try:
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(20)
    finally:
        signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(0)
        print("cleaned up")

signal.signal(signal.SIGINT, signal.{on_ctrl_c})
try:
    with sigterm_interrupts():
        block_on(work())
except KeyboardInterrupt:
    print("interrupted", flush=True)
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.parametrize("on_ctrl_c", ["default_int_handler", "SIG_IGN"])
def test_the_first_sigterm_interrupts_and_the_second_spares_the_clean_up(on_ctrl_c):
    program = PROGRAM.format(on_ctrl_c=on_ctrl_c)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("cleaned up\ninterrupted\n", "", -signal.SIGTERM)
