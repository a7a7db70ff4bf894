"""Loads the checkpoints, and decides which of them each flag is meant for."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from crossckpt import arch, formats
from crossckpt.check.ledger import Difference, Ledger
from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import CrossckptError, MismatchError, UsageError
from crossckpt.core.network import Network
from crossckpt.core.shapes import known
from crossckpt.loading import PathLike, SourceOptions, load_with_format

Source = Checkpoint | PathLike
_WEIGHTS_ONLY = ("onnx", "safetensors")
_PYTORCH = ("pytorch", "safetensors")
_ROUTED = ("source_format", "arch", "input_shape", "loss", "optimizer", "lr", "rename")


@dataclass(frozen=True)
class Side:
    """label: "A" or "B". module: the user's `file.py:callable`, if that is where its network comes from.

    flags: those that were needed to read it, as a command line has them.
    """

    label: str
    title: str
    format: str
    checkpoint: Checkpoint
    module: str | None = None
    flags: tuple[str, ...] = ()

    @property
    def network(self) -> Network:
        assert self.checkpoint.network is not None
        return self.checkpoint.network

    @property
    def has_own_names(self) -> bool:
        """PyTorch finds a tensor by its name. The others go by position, and their names are made up."""
        return self.checkpoint.origin.format == "pytorch"

    @property
    def is_weights_only(self) -> bool:
        return self.format in _WEIGHTS_ONLY

    def is_foreign_to(self, other: "Side") -> bool:
        """Whether a conversion between frameworks may lie between the two."""
        names = {each.format for each in (self, other)} - {"bundle"}
        return len(names | {each.checkpoint.origin.format for each in (self, other)}) > 1


@dataclass
class _Request:
    label: str
    source: Source
    options: dict[str, Any]
    bare: Side | None = None
    is_tried: bool = False

    def load(self, **more: Any) -> Side:
        options = {key: value for key, value in (self.options | more).items() if value is not None}
        if isinstance(self.source, Checkpoint):
            return Side(self.label, "a checkpoint in memory", "bundle", self.source)
        checkpoint, name = load_with_format(self.source, cast(SourceOptions, options), must_rename=False)
        spec = options.get("arch")
        module = spec if spec and _is_module(spec) else None
        return Side(self.label, str(self.source), name, checkpoint, module, tuple(_as_flags(options)))

    @property
    def plain(self) -> Side | None:
        """As it reads with no --arch, if it does."""
        if not self.is_tried:
            self.is_tried = True
            with contextlib.suppress(CrossckptError):
                self.bare = self.load()
        return self.bare

    def lacks(self, part: str) -> bool:
        return self.plain is None or getattr(self.plain.checkpoint, part) is None

    @property
    def format(self) -> str | None:
        if not isinstance(self.source, Checkpoint):
            with contextlib.suppress(CrossckptError, OSError):
                return formats.of_source(formats.locate(Path(self.source))).name
        return None


def _as_flags(options: dict[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        flag = "--from" if key == "source_format" else f"--{key.replace('_', '-')}"
        if isinstance(value, Mapping):
            value = [f"{old}={new}" for old, new in value.items()]
        if not isinstance(value, list | tuple):
            value = [value]
        for each in value if key == "rename" else [",".join(map(str, value))]:
            yield from (flag, str(each))


def load_sides(
    sources: Sequence[Source],
    options: SourceOptions,
    arch_b: str | None,
    data_shape: tuple[int, ...] | None,
    ledger: Ledger,
) -> list[Side]:
    """A source that does not fit its network is recorded in the ledger, and left out if no tensors load."""
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None and value != ()}
    requests = [_Request(label, source, {}) for label, source in zip("AB", sources, strict=False)]
    files = [each for each in requests if not isinstance(each.source, Checkpoint)]
    if (given and not files) or (arch_b and requests[-1] not in files):
        raise UsageError(f"Pass {', '.join(given) or 'arch'} to crossckpt.load, or give validate a path.")
    _route(files, given, arch_b)
    sides: list[Side] = []
    for request in requests:
        others = [each.bare for each in requests if each is not request and each.bare]
        shape = data_shape or next(filter(None, map(_row_shape, [*sides, *others])), None)
        try:
            sides.append(_loaded(request, shape))
        except MismatchError as error:
            _record(error, request, ledger)
            request.options = {key: request.options.get(key) for key in ("source_format", "rename")}
            sides += filter(None, [request.plain])
    return sides


def _route(requests: list[_Request], given: dict[str, Any], arch_b: str | None) -> None:
    """A flag is for the sources that do not say the thing themselves."""

    def hand(key: str, takers: list[_Request]) -> None:
        for each in takers if key in given else ():
            each.options[key] = given[key]

    hand("rename", requests)
    if "source_format" in given:
        name = formats.named(given["source_format"])[0].name
        hand("source_format", [each for each in requests if each.format in (None, name)] or requests[:1])
    for key in given.keys() - _ROUTED:
        hand(key, [each for each in requests if each.format in _PYTORCH][:1] or requests[:1])
    if len(requests) == 1 and not arch_b:
        requests[0].options |= given
        return
    lacking = {"loss": "objective", "optimizer": "optimizer", "lr": "optimizer", "arch": "network"}
    takers = {key: [each for each in requests if each.lacks(part)] for key, part in lacking.items() if key in given}
    if "arch" in given:
        spec = given["arch"]
        home = "pytorch" if _is_module(spec) else "nntrainer" if arch.is_nntrainer_ini(spec) else None
        at_home = [each for each in requests if home and each.format == home]
        takers["arch"] = requests[:1] if arch_b else takers["arch"] or (at_home or requests)[-1:]
    for key, own in takers.items():
        hand(key, own or requests)
    if arch_b:
        requests[-1].options["arch"] = arch_b
    if "input_shape" in given:
        unsure = [each for each in requests if "arch" in each.options or not (each.plain and _row_shape(each.plain))]
        hand("input_shape", unsure or requests[:1])


def _loaded(request: _Request, likely_shape: tuple[int, ...] | None) -> Side:
    options = request.options
    if request.bare and options.keys().isdisjoint(["arch", "input_shape", "loss", "optimizer", "lr"]):
        return request.bare
    try:
        return request.load()
    except UsageError as error:
        if not likely_shape or "arch" not in options or "input_shape" in options:
            raise
        try:
            return request.load(input_shape=likely_shape)
        except CrossckptError:
            raise error from None


def _is_module(spec: str) -> bool:
    return arch.is_torch_module(spec) or spec.startswith("hf:")


def _row_shape(side: Side) -> tuple[int, ...] | None:
    network = side.checkpoint.network
    return (known(network.inputs[0].shape) or network.inputs[0].example) if network else None


def _record(error: MismatchError, request: _Request, ledger: Ledger) -> None:
    for each in error.mismatches:
        layer = None if each.kind == "size" else each.name.rpartition(".")[0] or None
        ledger.add(Difference(each.kind, each.name, each.expected, each.found, layer, f"within {request.label}"))
    if not error.mismatches:
        ledger.add(Difference("value", str(request.source), "a network that fits", "one that does not"))
    cause, _, advice = str(error).rpartition(". ")
    fix = advice if cause else "Give the network that these tensors were trained in."
    ledger.diagnose(request.label, cause or advice.rstrip("."), fix)
