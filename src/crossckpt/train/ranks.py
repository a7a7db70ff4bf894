"""The processes of a data-parallel run. All that passes between them is sums, through torch.distributed."""

import contextlib
import os
import types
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

    def add_up_gradient(self, gradient: Array) -> None:
        """Likewise for the engine's own vector, which on CUDA does not leave the GPU."""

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
    def __init__(self, device: Device) -> None:
        self._torch = _torch()
        self._is_nccl = self._torch.distributed.get_backend() == "nccl"
        self._reduces_on_gpu = self._is_nccl and device == "cuda"
        self.rank, self.size = self._torch.distributed.get_rank(), self._torch.distributed.get_world_size()

    def add_up(self, array: Array) -> Array:
        shared = self._torch.from_numpy(array)
        sent = shared.cuda() if self._is_nccl else shared
        self._all_reduce(sent)
        if sent is not shared:
            shared.copy_(sent)
        return array

    def add_up_gradient(self, gradient: Array) -> None:
        if not self._reduces_on_gpu:
            self.add_up(gradient)
            return
        # Managed memory has the same address on the host and the GPU.
        described = types.SimpleNamespace(__cuda_array_interface__=gradient.__array_interface__ | {"version": 2})
        self._all_reduce(self._torch.as_tensor(described), waits=True)

    def _all_reduce(self, tensor: Any, *, waits: bool = False) -> None:
        try:
            self._torch.distributed.all_reduce(tensor)
            if waits:
                self._torch.cuda.synchronize()
        except RuntimeError as error:
            raise MachineError(
                f"Rank {self.rank} lost another rank ({str(error).splitlines()[0][-120:]}). Resume from the last save."
            ) from error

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
                if not torch.cuda.is_available():
                    raise MachineError("Ranks on CUDA need a torch that sees the GPU. Run crossckpt doctor.")
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
            torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
        except (RuntimeError, ValueError) as error:
            raise MachineError(f"The ranks could not connect: {str(error).splitlines()[0]}") from error
    return _TorchRanks(device)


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
