"""How an .ini's layers are connected, and the order in which nntrainer stores them."""

import heapq
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from crossckpt.core.errors import UnreadableError
from crossckpt.formats.nntrainer.section import Section

Sources = Mapping[str, Sequence[str]]

_NAME = re.compile(r"[a-z0-9][-_./a-z0-9]*")
_CONNECTION = re.compile(r"(.*?)(?:\(([0-9]{1,9})\))?")


def sources_of(layers: Sequence[Section]) -> dict[str, list[str]]:
    """The layers that each layer reads, in the file's order. An input reads none."""
    by_name: dict[str, Section] = {}
    for layer in layers:
        if not _NAME.fullmatch(layer.name) or by_name.setdefault(layer.name, layer) is not layer:
            raise UnreadableError(
                f"{layer.place()}: expected a name of letters, digits and -_./ that no other layer has, backbones "
                f"included, found {layer.name[:80]!r}. Rename the section."
            )
    sources: dict[str, list[str]] = {}
    for position, layer in enumerate(layers):
        if "input_layers" in layer.values:
            sources[layer.name] = [_source(layer, text, by_name) for text in layer.words("input_layers")]
        elif "input_shape" in layer.values:
            sources[layer.name] = []
        elif position == 0 or layer.type == "input":
            raise layer.error("input_shape", "sizes such as 1:28:28")
        else:
            sources[layer.name] = [layers[position - 1].name]
    return sources


def outputs_read(layer: Section, sources: Sources) -> list[tuple[str, int]]:
    """Each layer that this one reads, with the number of the output."""
    matches = (
        [_CONNECTION.fullmatch(text) for text in layer.words("input_layers")] if "input_layers" in layer.values else []
    )
    numbers = [int(match[2] or 0) for match in matches if match]
    return list(zip(sources[layer.name], numbers or [0], strict=False))


def with_multiouts(layers: Sequence[Section], sources: Sources) -> dict[str, list[str]]:
    """nntrainer puts a multiout after each output that is read twice. Behind a split, that changes the order."""
    reads = {layer.name: outputs_read(layer, sources) for layer in layers}
    counts = Counter(each for own in reads.values() for each in own)
    added = {each: f"{each[0]}({each[1]})" for each, count in counts.items() if count > 1}
    after: dict[str, dict[str, list[str]]] = {name: {} for name in reads}
    for (name, _), multiout in added.items():
        after[name][multiout] = [name]
    realized: dict[str, list[str]] = {}
    for name, own in reads.items():
        realized |= {name: [added.get(each, each[0]) for each in own], **after[name]}
    return realized


def readers_of(sources: Sources) -> dict[str, list[str]]:
    readers: dict[str, list[str]] = {name: [] for name in sources}
    for name, its_sources in sources.items():
        for source in its_sources:
            readers[source].append(name)
    return readers


def running_order(sources: Sources) -> list[str]:
    """The file's order, except that a layer waits for those it reads. Layers on a cycle are left out."""
    names, readers = list(sources), readers_of(sources)
    position = {name: index for index, name in enumerate(names)}
    waiting = {name: len(sources[name]) for name in names}
    ready = [position[name] for name in names if not waiting[name]]
    order = []
    while ready:
        order.append(names[heapq.heappop(ready)])
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, position[reader])
    return order


def storage_order(sources: Sources) -> list[str]:
    """The reverse of the order in which a depth-first search finishes, so that later branches come first."""
    readers = readers_of(sources)
    finished: list[str] = []
    seen: set[str] = set()
    path = [("", iter(sources))]
    while path:
        name = next((each for each in path[-1][1] if each not in seen), None)
        if name is None:
            finished.append(path.pop()[0])
        else:
            seen.add(name)
            path.append((name, iter(readers[name])))
    return finished[-2::-1]


def _source(layer: Section, text: str, by_name: Mapping[str, Section]) -> str:
    match = _CONNECTION.fullmatch(text)
    if match is None or match[1] not in by_name:
        raise layer.error("input_layers", f"names of layer sections, which {text[:60]!r} is not")
    # Every output of a multiout is the same value.
    if int(match[2] or 0) and by_name[match[1]].type not in ("multiout", "split"):
        raise layer.error("input_layers", f"output 0 of {match[1]}, which has no other")
    return match[1]
