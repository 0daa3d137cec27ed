"""The share of the time for which a GPU is leased, with four lanes. It needs a GPU, or a cluster with one.

The kernels are real: a target's seed, changed just enough to be compiled anew. The replies are simulated and
come at once, so that candidates are always waiting. The clock starts with the first lease for one.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from simulated import Delays, EndlessModel
from simulation import drive, new_run

from harness.evidence import Wanted
from harness.survey import choose_architecture, outline_target
from harness.target import locate_target, read_target
from kernel_search.workers import open_workers


class Reseeder(EndlessModel):
    def __init__(self, seed: str) -> None:
        super().__init__(Delays(), 0)
        self.seed, self.count, self.first_asked = seed, 0, 0.0

    def kernel(self, topic: str) -> str:
        """Triton's cache goes by the line on which a kernel starts."""
        self.count, self.first_asked = self.count + 1, self.first_asked or time.time()
        return f"```python\n{f'# {topic}{chr(10)}' * self.count}{self.seed}\n```"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="mxfp4_moe")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--ray")
    options = parser.parse_args()
    path, leases = locate_target(options.target), []
    target, seed = read_target(path), (path.parent / "kernels" / "seed.py").read_text()

    with tempfile.TemporaryDirectory() as folder, open_workers(options.ray, 60, print) as workers:
        if (card := asyncio.run(workers.find_card(Wanted()))) is None:
            raise SystemExit("there is no GPU")
        on_gpu = workers.on_gpu

        async def on_gpu_timed(
            card: Any, function: Callable[..., Any], *arguments: Any, **keywords: Any
        ) -> Any:
            began, result, ended = await on_gpu(
                card, lambda: (time.time(), function(*arguments), time.time()), **keywords
            )
            leases.append((began, ended))
            return result

        workers.on_gpu = on_gpu_timed
        outline = outline_target(target, choose_architecture(None, card), None, 120)
        run, model = new_run(Path(folder, "log.db"), None, target, outline), Reseeder(seed)
        drive(run, model, workers, card, lanes=4, max_minutes=options.minutes, max_candidates=10**6)
    counted = [(began, ended) for began, ended in leases if began > model.first_asked > 0]
    if not counted:
        raise SystemExit("no candidate was measured: give more --minutes")
    span = max(ended for _, ended in counted) - min(began for began, _ in counted)
    share = sum(ended - began for began, ended in counted) / span
    print(f"{card.name}: leased for {share:.1%} of {span:.0f} s, in {len(counted)} leases.")


if __name__ == "__main__":
    main()
