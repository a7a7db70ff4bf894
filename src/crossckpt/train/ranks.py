"""The processes of a data-parallel run. All that passes between them is sums, through torch.distributed."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import MachineError, MismatchError, UsageError
from crossckpt.core.tensor import Array, raw_bytes
from crossckpt.engine import Device


class Ranks:
    """One process on its own, and the base of several."""

    rank = 0
    size = 1

    def add_up(self, array: Array) -> Array:
        """Replaces a contiguous array by its sum over the ranks, and returns it."""
        return array

    def any(self, flag: bool) -> bool:
        return flag

    def of_first(self, value: float) -> float:
        """Rank 0's value, for a decision that all must take alike."""
        return float(self.add_up(np.array([value if self.rank == 0 else 0.0]))[0])

    def require_same_start(self, start: Checkpoint) -> None:
        if self.size > 1:
            digest = xxhash.xxh3_64()
            for name in start.trainable:
                digest.update(raw_bytes(start.tensors[name].numpy()))
            counters = start.iteration, start.epoch
            run = start.optimizer, start.objective, start.recipe
            self.require_same({"weights": digest.digest(), "counters": counters, "optimizer, loss and recipe": run})

    def require_same(self, facts: Mapping[str, object]) -> None:
        digests = np.zeros((self.size, len(facts)))
        digests[self.rank] = [xxhash.xxh32_intdigest(ascii(fact).encode()) for fact in facts.values()]
        for rank, row in enumerate(self.add_up(digests)):
            if other := [name for name, first, own in zip(facts, digests[0], row, strict=True) if first != own]:
                raise MismatchError(
                    f"Expected every rank to have the same {other[0]}, found that rank {rank} differs from rank 0. "
                    "Give all ranks the same files and flags."
                )


class _TorchRanks(Ranks):
    def __init__(self) -> None:
        self._torch = _torch()
        self.rank, self.size = self._torch.distributed.get_rank(), self._torch.distributed.get_world_size()

    def add_up(self, array: Array) -> Array:
        shared = self._torch.from_numpy(array)
        sent = shared.cuda() if self._torch.distributed.get_backend() == "nccl" else shared
        try:
            self._torch.distributed.all_reduce(sent)
        except RuntimeError as error:
            raise MachineError(
                f"Rank {self.rank} lost another rank ({str(error).splitlines()[0][-120:]}). Resume from the last save."
            ) from error
        if sent is not shared:
            shared.copy_(sent)
        return array

    def any(self, flag: bool) -> bool:
        return bool(self.add_up(np.array([float(flag)]))[0])


def is_launched() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, started this process as one of several."""
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1") and "RANK" in os.environ


def is_first_rank() -> bool:
    return not is_launched() or os.environ["RANK"] == "0"


def join(device: Device) -> Ranks:
    """The process group that the caller has made, or else the one that the launcher describes."""
    torch = _torch()
    if not torch.distributed.is_initialized():
        if "RANK" not in os.environ:
            raise UsageError("A distributed Trainer needs a process group. Start the script with torchrun.")
        try:
            if device == "cuda":
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
            torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
        except (RuntimeError, ValueError) as error:
            raise MachineError(f"The ranks could not connect: {str(error).splitlines()[0]}") from error
    return _TorchRanks()


@contextlib.contextmanager
def process_group() -> Iterator[bool]:
    """Says whether this process is one of several, and ends a group that is made inside."""
    if not is_launched():
        yield False
        return
    distributed = _torch().distributed
    was_there = distributed.is_initialized()
    try:
        yield True
    finally:
        if distributed.is_initialized() and not was_there:
            distributed.destroy_process_group()


def _torch() -> Any:
    try:
        import torch.distributed
    except ImportError as error:
        raise MachineError("Training on several ranks needs torch.distributed. Install torch.") from error
    return torch
