"""--select of one child of a model, such as `actor`: its tensors and their training state, under its own names."""

import dataclasses
from collections.abc import Iterable

from msgspec.structs import replace

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.errors import UsageError
from crossckpt.core.findings import Finding
from crossckpt.formats.pytorch.dialect import Dialect, unwrapped
from crossckpt.formats.pytorch.entries import listed


def only_child(checkpoint: Checkpoint, child: str) -> Checkpoint:
    prefix = unwrapped(f"{child}.", Dialect.of(checkpoint.origin).prefix)
    every_name = [*checkpoint.tensors, *checkpoint.aliases]
    names: dict[str, str] = {}
    aliases = {}
    for name in (name for name in every_name if name.startswith(prefix)):
        own = name.removeprefix(prefix)
        if (first := names.setdefault(checkpoint.aliases.get(name, name), own)) != own:
            aliases[own] = first
    if not names:
        raise UsageError(f"--select: expected the start of tensors' names ({listed(every_name)}), found {child!r}.")
    names = {name: names[name] for name in checkpoint.tensors if name in names}

    def new(old: Iterable[str]) -> tuple[str, ...]:
        return tuple(names[name] for name in old if name in names)

    optimizer, findings = checkpoint.optimizer, list(checkpoint.findings)
    if optimizer:
        groups = tuple(replace(each, parameters=kept) for each in optimizer.groups if (kept := new(each.parameters)))
        clipping = tuple(
            replace(each, parameters=kept) for each in optimizer.clipping if (kept := new(each.parameters))
        )
        steps = {names[name]: count for name, count in optimizer.steps.items() if name in names}
        optimizer = replace(optimizer, groups=groups, steps=steps, clipping=clipping) if groups else None
    if others := dict.fromkeys(name.partition(".")[0] for name in checkpoint.tensors if name not in names):
        findings.append(Finding("dropped", listed(others), f"outside --select {listed([child])}"))
    return dataclasses.replace(
        checkpoint,
        tensors={own: checkpoint.tensors[name] for name, own in names.items()},
        aliases=aliases,
        buffers=frozenset(new(checkpoint.buffers)),
        frozen=frozenset(new(checkpoint.frozen) if optimizer else ()),
        network=None,
        objective=None,
        normalizer={},
        optimizer=optimizer,
        slots={names[name]: slots for name, slots in checkpoint.slots.items() if name in names},
        origin=Dialect().origin(),
        findings=tuple(findings),
    )
