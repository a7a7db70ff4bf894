"""Both kinds of network as one list of vertices, in the order in which their parameters are stored."""

from collections import deque
from dataclasses import dataclass

from crossckpt.core.names import UniqueNames
from crossckpt.formats.dl4j.conf import Conf

GRAPH_PACKAGE = "org.deeplearning4j.nn.conf.graph"


@dataclass(frozen=True)
class Vertex:
    """A layer (`layer_conf` holds it under "layer"), another kind of vertex (`other`), or only a preprocessor."""

    name: str
    inputs: tuple[str, ...]
    preprocessor: Conf | None = None
    layer_conf: Conf | None = None
    other: Conf | None = None
    is_frozen_vertex: bool = False


@dataclass(frozen=True)
class Topology:
    """`outputs` maps each output's name to its vertex. `settings` has the options of the network as a whole."""

    inputs: list[str]
    vertices: list[Vertex]
    outputs: dict[str, str]
    settings: Conf


def topology_of(root: Conf) -> Topology:
    return _graph(root) if root.has("vertices") else _sequence(root)


def _sequence(root: Conf) -> Topology:
    confs, preprocessors = root.children("confs"), root.optional_child("inputPreProcessors")
    if not confs:
        raise root.invalid("expected layers under 'confs' or 'vertices', found none")
    # Nothing makes the layer names of a MultiLayerNetwork unique.
    names, vertices = UniqueNames(["input"]), list[Vertex]()
    for index, conf in enumerate(confs):
        name = names.claim(conf.child("layer").get("layerName", str, "") or f"layer{index}")
        preprocessor = preprocessors.optional_child(str(index)) if preprocessors else None
        vertices.append(Vertex(name, (vertices[-1].name if vertices else "input",), preprocessor, conf))
    return Topology(["input"], vertices, {"output": vertices[-1].name}, confs[0])


def _graph(root: Conf) -> Topology:
    inputs, outputs = root.get("networkInputs", list[str]), root.get("networkOutputs", list[str])
    confs, sources = root.child("vertices"), root.child("vertexInputs")
    reads = {name: tuple(sources.get(name, list[str])) for name in confs.raw}
    order = root.get("topologicalOrderStr", list[str], []) or hash_order(inputs, reads)
    if sorted(order) != sorted({*inputs, *reads}) or len(order) != len(inputs) + len(reads):
        raise root.invalid("expected each input and vertex once in a topological order, found a cycle or other names")
    placed = set(inputs)
    for name in (name for name in order if name in reads):
        if not reads[name] or not placed.issuperset(reads[name]):
            raise sources.invalid(f"expected {name!r} to read earlier vertices, found {list(reads[name])}")
        placed.add(name)
    if not outputs or not set(outputs) <= set(reads):
        raise root.invalid(f"expected 'networkOutputs' to name vertices, found {outputs}")
    vertices = [_vertex(name, reads[name], confs.child(name)) for name in order if name in reads]
    return Topology(inputs, vertices, {name: name for name in outputs}, root.child("defaultConfiguration"))


def _vertex(name: str, inputs: tuple[str, ...], conf: Conf, is_frozen: bool = False) -> Vertex:
    kind = conf.class_in(GRAPH_PACKAGE)
    if kind == "FrozenVertex" and not is_frozen:
        return _vertex(name, inputs, conf.child("underlying"), is_frozen=True)
    if kind == "LayerVertex":
        return Vertex(name, inputs, conf.optional_child("preProcessor"), conf.child("layerConf"), None, is_frozen)
    if kind == "PreprocessorVertex":
        return Vertex(name, inputs, conf.child("preProcessor"), is_frozen_vertex=is_frozen)
    return Vertex(name, inputs, other=conf, is_frozen_vertex=is_frozen)


def hash_order(inputs: list[str], reads: dict[str, tuple[str, ...]]) -> list[str]:
    """DL4J's order when none is stored: Kahn's algorithm, visiting successors as a Java HashSet of indices does."""
    index = {name: position for position, name in enumerate([*inputs, *reads])}
    readers: dict[str, list[str]] = {}
    for name, sources in reads.items():
        for source in dict.fromkeys(sources):
            readers.setdefault(source, []).append(name)
    waiting = {name: len(set(sources)) for name, sources in reads.items()}
    queue, order = deque(inputs), []
    while queue:
        order.append(queue.popleft())
        successors, table_size = readers.get(order[-1], []), 16
        while len(successors) > 0.75 * table_size:
            table_size *= 2
        for _, _, name in sorted((index[name] % table_size, index[name], name) for name in successors):
            waiting[name] -= 1
            if not waiting[name]:
                queue.append(name)
    return order
