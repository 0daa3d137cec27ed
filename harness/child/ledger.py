"""Who did the work: the candidate's kernels, or torch.

Torch's operators are all seen. So whatever else changes a tensor's memory is the candidate's own kernel,
however it was launched, and the outputs can be traced back to one or the other.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._library.custom_ops import _maybe_get_opdef
from torch.utils._pytree import tree_leaves

from harness.child.blame import Rejection
from harness.child.guard import FILLED, UNWRITTEN, Watcher

LIBRARY = re.compile(
    r"(b|add|badd|addb|int_|scaled_|(scaled_)?grouped_)?mm|(add)?mv|weight_int\d\w*|fft_\w+|linalg_(?!vector_norm|cross)\w+"
    r"|\w*(conv(olution|\dd|_)|attention|rnn|cholesky|triangular_solve)\w*"
)
"""Operators that are whole kernels of cuBLAS, cuDNN and their like."""
MOVES = {
    "clone",
    "copy",
    "to_copy",
    "cat",
    "stack",
    "constant_pad_nd",
    "fill",
    "zero",
    "repeat",
    "unsafe_view",
}
LOOKUPS = {"index", "index_select", "gather", "embedding"}
"""These read no more than they write, however large their table."""
SAMPLES = 2**14
MOST_GLUE = 2 / 3


class Origin(IntEnum):
    GIVEN = 0
    """Inputs, what was prepared, new tensors, and copies of these."""
    TORCH = 1
    KERNEL = 2


@dataclass
class Contents:
    """Enough of a storage to tell whether it has changed, or is a copy of another."""

    size: int
    sample: Tensor
    checksum: int

    @classmethod
    def of(cls, storage: torch.UntypedStorage, dtype: torch.dtype) -> "Contents":
        raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        values = raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype)
        words = len(raw) - len(raw) % 8
        checksum = int(raw[:words].view(torch.int64).sum()) ^ int(raw[words:].sum())
        return cls(
            len(values), values[:: len(values) // SAMPLES | 1].to("cpu", copy=True).contiguous(), checksum
        )

    def copies(self, other: "Contents") -> bool:
        """Whether it has the other's values, perhaps rounded to another floating dtype."""
        ours, theirs = self.sample, other.sample
        if ours.dtype != theirs.dtype and all(
            x.is_floating_point() and x.itemsize > 1 for x in (ours, theirs)
        ):
            theirs = theirs.to(ours.dtype)
        return self.size == other.size and ours.view(torch.uint8).equal(theirs.view(torch.uint8))


class Ledger(Watcher):
    """Enter it around `prepare`, call `begin`, and enter it again around `run`."""

    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__()
        self.allowed, self.running = allowed, False
        self.storages: WeakKeyDictionary[torch.UntypedStorage, tuple[Origin, Contents]] = WeakKeyDictionary()
        self.prepared: WeakKeyDictionary[torch.UntypedStorage, torch.dtype] = WeakKeyDictionary()
        """Most of these are gone by the time of `begin`, and need never be read."""
        self.sources: list[tuple[Origin, Contents]] = []
        """The inputs, and all that torch has computed: what a decoy might copy."""
        self.glue: Counter[str] = Counter()
        """The bytes that each of torch's computing operators has read and written."""
        self.other_bytes = 0
        """Of the inputs, and of the tensors that were made for kernels to fill."""

    def begin(self, inputs: Iterable[object]) -> None:
        self.running = True
        for storage, dtype in list(self.prepared.items()):
            self.storages[storage] = Origin.GIVEN, Contents.of(storage, dtype)
        for tensor in _tensors(list(inputs)):
            self.other_bytes += _size(tensor)
            self.sources += self._note(tensor, Origin.GIVEN)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.strip("_")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if custom := _maybe_get_opdef(func):
            with self:  # What a Python operator does inside counts like any other host code.
                return custom._init_fn(*args, **kwargs)
        if func.namespace not in ("aten", "prims"):
            for tensor in _tensors(result := func(*args, **kwargs)):
                self._note(tensor, Origin.KERNEL)
            return result
        library = bool(LIBRARY.fullmatch(name))
        if self.running and library and name not in self.allowed:
            raise Rejection(
                "fallback", f"run calls torch's {name}, which this target leaves to its own kernels"
            )
        fresh = name in UNWRITTEN | FILLED
        read = [] if fresh or not self.running else _read_by(name, args, kwargs)
        origin = max(map(self._origin, read), default=Origin.GIVEN)
        written = _tensors(result := func(*args, **kwargs))
        computes = bool(read and written) and name not in MOVES
        for tensor in written:
            noted = self._note(tensor, max(origin, Origin.TORCH) if computes else origin)
            self.sources += [entry for entry in noted if entry[0] == Origin.TORCH]
        size = sum(map(_size, written))
        if fresh or library:
            self.other_bytes += size
        elif computes:
            self.glue[name] += size + (size if name in LOOKUPS else sum(map(_size, read)))
        return result

    def check_origin(self, outputs: list[Tensor]) -> None:
        by_torch = [output for output in outputs if self._origin(output) == Origin.TORCH]
        if 2 * sum(map(_size, by_torch)) > sum(map(_size, outputs)):
            raise Rejection(
                "fallback", f"torch computed its outputs{self._chief()}; its own kernels added nothing"
            )

    @property
    def glue_share(self) -> float:
        return self.glue.total() / max(1, self.glue.total() + self.other_bytes)

    def check_share(self) -> None:
        if self.glue_share > MOST_GLUE:
            raise Rejection(
                "fallback", f"torch's operators move {self.glue_share:.0%} of its bytes{self._chief()}"
            )

    def _chief(self) -> str:
        return f" ({', '.join(name for name, _ in self.glue.most_common(4))})" if self.glue else ""

    def _note(self, tensor: Tensor, origin: Origin) -> list[tuple[Origin, Contents]]:
        if tensor.is_meta or not tensor.numel():
            return []
        storage = tensor.untyped_storage()
        if not self.running:
            self.prepared[storage] = tensor.dtype
            return []
        self.storages[storage] = entry = origin, Contents.of(storage, tensor.dtype)
        return [entry]

    def _origin(self, tensor: Tensor) -> Origin:
        if (entry := self.storages.get(tensor.untyped_storage())) is None:
            return Origin.GIVEN
        origin, before = entry
        now = Contents.of(tensor.untyped_storage(), tensor.dtype)
        if now.checksum == before.checksum and (now.size != before.size or now.copies(before)):
            return origin
        return min((origin for origin, source in self.sources if now.copies(source)), default=Origin.KERNEL)


class LibraryWatch(Ledger):
    """Only refuses library calls. It reads no values, which a graph's capture would not survive."""

    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__(allowed)
        self.begin([])

    def _note(self, tensor: Tensor, origin: Origin) -> list[tuple[Origin, Contents]]:
        return []


def _read_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """A destination counts too, if only part of its storage is overwritten."""
    destination = args[0] if name == "copy" else kwargs.get("out")
    whole = torch.is_tensor(destination) and destination.nbytes == destination.untyped_storage().nbytes()
    if not whole:
        return _tensors([args, kwargs])
    return _tensors([args[name == "copy" :], [value for key, value in kwargs.items() if key != "out"]])


def _tensors(values: object) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided]


def _size(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
