"""The network under construction, and what stands for each value of `forward` meanwhile."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from crossckpt.arch.torch_module.inventory import Inventory
from crossckpt.core.errors import UnsupportedError
from crossckpt.core.findings import Finding
from crossckpt.core.layers import Concat, Layer, Recurrent, Reshape, Select, StopGradient
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Node
from crossckpt.core.shapes import Shape, ShapeError, known, show


class RefusedError(Exception):
    """The vocabulary cannot express this exactly. The message continues a sentence that starts with the layer."""


class SkippedError(Exception):
    """An input comes from a layer that has already been reported."""


@dataclass(frozen=True)
class Free:
    """A size that the model does not fix."""

    is_batch: bool = False


BATCH = Free(is_batch=True)
UNKNOWN = object()


@dataclass(eq=False)
class Flow:
    """A tensor that a layer or an input gives. An in-place operation changes this object, as it does the tensor.

    batch_at: 1 while the real tensor is time-major. `shape` always leaves the batch axis out.
    views: all the flows that may share its memory. One is `stale` once another has been written to.
    """

    node: str
    shape: Shape
    batch_at: int = 0
    views: list["Flow"] = field(default_factory=list)
    stale: bool = False

    def __post_init__(self) -> None:
        self.views.append(self)

    @property
    def dims(self) -> tuple[int | Free, ...]:
        sizes = [Free() if size is None else size for size in self.shape]
        return (*sizes[: self.batch_at], BATCH, *sizes[self.batch_at :])

    def overwrite_with(self, result: "Flow") -> "Flow":
        for view in self.views:
            view.stale = view is not self
        self.node, self.shape, self.batch_at = result.node, result.shape, result.batch_at
        return self


@dataclass(frozen=True)
class FinalStates:
    """The h_n of a recurrent layer, which can be had only from its output sequence."""

    sequence: Flow
    layer: Recurrent


@dataclass(frozen=True)
class Unusable:
    """Harmless unless something reads it."""

    what: str


@dataclass(frozen=True)
class Zeros:
    """A tensor of zeros, as an initial recurrent state."""


class Builder:
    def __init__(self, inventory: Inventory, inputs: Iterable[str], module_names: Iterable[str]) -> None:
        self.inventory, self.inputs = inventory, tuple(inputs)
        self.nodes: dict[str, Node] = {}
        self.findings: list[Finding] = []
        self.index_inputs: set[str] = set()
        self.name, self.is_module, self.no_grad = "", False, False
        self._with_gradient: set[str] = set()
        self._names = UniqueNames([*self.inputs, *module_names])

    def add(
        self,
        layer: Layer,
        *inputs: object,
        tensors: Mapping[str, object] | None = None,
        is_view: bool = False,
        any_order: bool = False,
    ) -> Flow:
        """`tensors` holds the real tensor for each role. A layer with `any_order` takes a time-major input too."""
        names = self._tensor_names(layer, tensors or {})
        flows = [self.flow(each, any_order=any_order) for each in inputs]
        if len({flow.batch_at for flow in flows}) > 1:
            raise RefusedError("combines a time-major tensor with a batch-first one")
        shape = layer.output_shape(tuple(flow.shape for flow in flows))
        has_own_name = self.is_module and self.name not in self.nodes and self.name not in self.inputs
        name = self.name if has_own_name else self._names.claim(self.name)
        self.nodes[name] = Node(name, layer, tuple(flow.node for flow in flows), names)
        result = Flow(name, shape, flows[0].batch_at, flows[0].views if is_view else [])
        if not isinstance(layer, StopGradient) and (names or any(each.node in self._with_gradient for each in flows)):
            self._with_gradient.add(name)
        if self.no_grad and names:
            result.node = self._names.claim("detach")
            self.nodes[result.node] = Node(result.node, StopGradient(), (name,))
        return result

    def repeat(self, node: Node, input: str) -> str:
        """Applies a node's layer to another input of the same shape."""
        name = self._names.claim(node.name)
        self.nodes[name] = Node(name, node.layer, (input,), node.tensors)
        return name

    def final_state(self, states: FinalStates, direction: int) -> Flow:
        """The reverse direction ends at the first step, in the second half of the features."""
        state = self.add(Select(1, 0 if direction else -1), states.sequence, is_view=True)
        if not states.layer.bidirectional:
            return state
        halves = self.add(Reshape((2, states.layer.hidden_size)), state, is_view=True)
        return self.add(Select(1, direction), halves, is_view=True)

    def _all_final_states(self, states: FinalStates) -> Flow:
        ends = [self.final_state(states, direction) for direction in range(1 + states.layer.bidirectional)]
        joined = self.add(Concat(), *ends, is_view=True) if ends[1:] else ends[0]
        result = self.add(Reshape((len(ends), states.layer.hidden_size)), joined, is_view=True)
        result.batch_at = 1
        return result

    def flow(self, value: object, *, any_order: bool = False, spatial_axes: int | None = None) -> Flow:
        if value is UNKNOWN:
            raise SkippedError
        if isinstance(value, FinalStates) and value.layer.depth == 1:
            is_module, self.is_module = self.is_module, False  # The module's name is for its own layer.
            value, self.is_module = self._all_final_states(value), is_module
        if not isinstance(value, Flow):
            raise RefusedError(f"reads {_describe(value)}")
        if value.stale:
            raise RefusedError("reads a tensor after an in-place change to a view of it; write that out of place")
        # Whether that gradient ends here depends on whether the operation happens to return its input.
        if self.no_grad and value.node in self._with_gradient:
            raise RefusedError("runs with gradients off on a tensor that has one; detach() it before the block")
        if value.batch_at and not any_order:
            raise RefusedError("reads a tensor whose first axis is not the batch")
        if spatial_axes is not None and len(value.shape) != spatial_axes + 1:
            raise ShapeError(f"expects channels and {spatial_axes} more axes in each row, found {show(value.shape)}")
        return value

    def axis(self, flow: Flow, dim: object) -> int:
        """The axis as the core numbers it."""
        rank = len(flow.shape) + 1
        if not isinstance(dim, int) or not -rank <= dim < rank:
            raise ShapeError(f"works on axis {dim}, which rows of {show(flow.shape)} do not have")
        if dim % rank == flow.batch_at:
            raise RefusedError("works along the batch axis")
        return dim % rank + (dim % rank < flow.batch_at)

    def approximate(self, detail: str) -> None:
        self.findings.append(Finding("approximated", self.name, detail))

    def _tensor_names(self, layer: Layer, tensors: Mapping[str, object]) -> dict[str, str]:
        names = {}
        for role, spec in layer.tensor_specs().items():
            if tensors.get(role) is UNKNOWN:
                raise SkippedError
            name = self.inventory.name_of(tensors.get(role))
            if name is None or self.inventory.specs[name].shape != spec.shape:
                raise RefusedError(f"needs its {role} to be a saved tensor of shape {list(spec.shape)}")
            names[role] = name
        return names


def require(**settings: tuple[object, object]) -> None:
    """Each setting is (found, the only value that the vocabulary has)."""
    if others := [f"{name}={found!r}" for name, (found, only) in settings.items() if found != only]:
        raise RefusedError(f"has {', '.join(others)}")


def fixed(shape: Shape) -> tuple[int, ...]:
    if (sizes := known(shape)) is None:
        raise ShapeError(f"needs fixed sizes, found {show(shape)}")
    return sizes


def refusal(spec: str, problems: Mapping[str, str]) -> UnsupportedError:
    listing = "".join(f"\n  {name}: {problem}" for name, problem in problems.items())
    return UnsupportedError(
        f"--arch {spec}: these parts have no exact equivalent among crossckpt's layers. Rewrite them, or leave out "
        f"--arch to convert the tensors alone:{listing}"
    )


def _describe(value: object) -> str:
    if isinstance(value, Unusable):
        return value.what
    if isinstance(value, FinalStates):
        return "the final states of all the levels of a recurrent layer; take h_n[-1]"
    return "a constant or a parameter where a layer's output is expected"
