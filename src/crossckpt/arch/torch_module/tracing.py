"""Records what a module's `forward` does, with torch.fx, and closes the gaps through which fx loses behaviour."""

import contextlib
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch.autograd import Variable

from crossckpt.arch.torch_module.builder import refusal
from crossckpt.arch.torch_module.helpers import is_helper
from crossckpt.arch.torch_module.inventory import Inventory
from crossckpt.arch.torch_module.modules import has_own_forward, is_layer, setting_problems
from crossckpt.arch.torch_module.user_code import describe_failure
from crossckpt.core.findings import Finding

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_MODE_DEPENDENT = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd, nn.MultiheadAttention)


class Root(nn.Module):
    """Lets a module that is itself one layer be traced like any other, and leaves optional arguments alone."""

    def __init__(self, model: nn.Module, arity: int) -> None:
        super().__init__()
        self.model, self.arity = model, arity

    def forward(self, inputs: Any) -> Any:
        return self.model(*[inputs[index] for index in range(self.arity)])


@dataclass(frozen=True)
class Trace:
    """The training-mode graph of `root`. `problems` holds what is already known to rule it out, by layer."""

    spec: str
    root: Root
    graph: fx.Graph
    input_names: tuple[str, ...]
    inventory: Inventory
    problems: dict[str, str]
    findings: tuple[Finding, ...]


def trace(module: nn.Module, spec: str, value_so_far: Callable[[Trace, fx.Node], object]) -> Trace:
    """`value_so_far` answers what `forward` asks about shapes on the way."""
    module = unwrapped(module)
    if lazy := [name for name, each in module.named_parameters() if nn.parameter.is_lazy(each)]:
        raise refusal(spec, dict.fromkeys(lazy, "has no size yet; run the module once before returning it"))
    names = input_names(module)
    root, inventory = Root(module, len(names)), Inventory(module)
    problems = dict(_hooks(module)) | dict.fromkeys(inventory.overlapping(), "shares memory with another parameter")
    findings = []
    if not module.training and any(isinstance(each, _MODE_DEPENDENT) for each in module.modules()):
        detail = (
            "the module came in eval mode, and is trained in training mode. To freeze a child, call eval() on it alone"
        )
        findings.append(Finding("assumed", "mode", detail))
    left_in_eval = [each for each in module.modules() if module.training and not each.training]

    def value_of(node: fx.Node) -> object:
        return value_so_far(Trace(spec, root, node.graph, names, inventory, {}, ()), node)

    try:
        module.eval()
        inference = _record(root, value_of)
        module.train()
        for child in left_in_eval:
            child.training = False
        graph = _record(root, value_of)
    except Exception as error:
        problems["forward"] = (
            f"cannot be traced ({describe_failure(error, spec)}). It must not depend on its data, and may branch on a "
            "shape only with --input-shape"
        )
        raise refusal(spec, setting_problems(module, inventory) | problems) from error
    if _outline(graph) != _outline(inference):
        problems["forward"] = "computes other things in training than in eval mode, or from one call to the next"
    for node in inference.nodes:
        if _is_dropout(node) and _dropout_is_on(node) and _dropout_rate(node):
            problems[node.name] = "drops in eval mode too; pass training=self.training"
        if _is_attention(node) and _argument(node, 6, "training") and _argument(node, 5, "dropout"):
            problems[node.name] = "drops in eval mode too; pass training=self.training"
        if _is_batch_norm(node) and _argument(node, 5, "training"):
            problems[node.name] = "uses the batch's statistics in eval mode too; pass training=self.training"
    problems |= dict.fromkeys(inventory.changed_in(module), "is changed by forward")
    return Trace(spec, root, graph, names, inventory, problems, tuple(findings))


class _Proxy(fx.Proxy):
    """fx would record `a += b` as `a + b`, and so hide it from other readers of `a`."""

    def _in_place(self, operation: Callable[..., Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operation, (self, other), {})

    def __iadd__(self, other: Any) -> fx.Proxy:
        return self._in_place(operator.iadd, other)

    def __isub__(self, other: Any) -> fx.Proxy:
        return self._in_place(operator.isub, other)

    def __imul__(self, other: Any) -> fx.Proxy:
        return self._in_place(operator.imul, other)

    def __itruediv__(self, other: Any) -> fx.Proxy:
        return self._in_place(operator.itruediv, other)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "requires_grad", "grad"):
            raise fx.proxy.TraceError(f"it assigns to a tensor's {name}")
        super().__setattr__(name, value)


class _Tracer(fx.Tracer):
    def __init__(self, helpers: tuple[Callable[..., Any], ...], value_of: Callable[[fx.Node], object]) -> None:
        super().__init__(autowrap_functions=helpers)
        self._value_of, self._is_paused = value_of, False

    def to_bool(self, obj: fx.Proxy) -> bool:
        value = self._value(obj)
        return value if isinstance(value, bool) else super().to_bool(obj)

    def iter(self, obj: Any) -> Iterator[Any]:
        value = self._value(obj)
        return (obj[index] for index in range(len(value))) if isinstance(value, tuple) else super().iter(obj)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        return attr_val if self._is_paused else super().getattr(attr, attr_val, parameter_proxy_cache)

    def _value(self, obj: fx.Proxy) -> object:
        # Translating reads the modules' tensors, which fx would otherwise record as steps of forward.
        node, self._is_paused = obj.node, True
        try:
            return self._value_of(node)
        finally:
            self._is_paused = False

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A module that `forward` makes on the spot, as in `nn.ReLU()(x)`, has no name, so it is traced through."""
        if any(m is each for each in self.root.modules()):
            with self._counting_batches(m):
                return super().call_module(m, forward, args, kwargs)
        if m.state_dict() or any(_hooks(m)):
            raise fx.proxy.TraceError(f"it calls a {type(m).__name__} that is not one of the module's children")
        return forward(*args, **kwargs)

    @contextlib.contextmanager
    def _counting_batches(self, module: nn.Module) -> Iterator[None]:
        """A batch norm with its own forward advances its counter for real, which fx does not record."""
        counter = module._buffers.get("num_batches_tracked")
        if counter is None or counter.is_meta or not has_own_forward(module):
            yield
            return
        start, module._buffers["num_batches_tracked"] = len(self.graph.nodes), torch.zeros_like(counter)
        yield
        norms = [node for node in list(self.graph.nodes)[start:] if _is_batch_norm(node)]
        counted = int(module.get_buffer("num_batches_tracked"))
        if len(norms) == 1 and counted == _argument(norms[0], 5, "training"):
            norms[0].meta["counter"] = counter
        if not counted or (len(norms) == 1 and "counter" in norms[0].meta):
            module._buffers["num_batches_tracked"] = counter

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_layer(m) or super().is_leaf_module(m, module_qualified_name)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        node.meta["no_grad"] = not torch.is_grad_enabled()
        node.meta["autocast"] = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        return _Proxy(node, self)


def _record(root: Root, value_of: Callable[[fx.Node], object]) -> fx.Graph:
    namespaces = [getattr(type(each).forward, "__globals__", {}) for each in root.model.modules()]
    namespaces = list({id(each): each for each in namespaces}.values())
    helpers = [each for names in namespaces for each in names.values() if inspect.isfunction(each) and is_helper(each)]
    with contextlib.ExitStack() as restore:
        # fx can record neither `len` nor the `Variable` of older scripts, so they get stand-ins meanwhile.
        for names in (*namespaces, vars(torch.autograd)):
            if "len" not in names and not names.get("__name__", "").startswith("torch."):
                restore.callback(names.pop, "len")
                names["len"] = _len
            if names.get("Variable") is Variable:
                restore.callback(names.update, Variable=Variable)
                names["Variable"] = lambda data, requires_grad=False: data.detach()
        restore.enter_context(mock.patch.object(torch, "zeros", functools.partial(_zeros, torch.zeros)))
        restore.enter_context(mock.patch.object(torch.Tensor, "new_zeros", _new_zeros))
        return _Tracer(tuple(helpers), value_of).trace(root)


def _zeros(zeros: Callable[..., Any], *sizes: Any, **options: Any) -> Any:
    """Older releases of torch hand `zeros(2, x.size(0), 8)` to fx only if the first size is the traced one."""
    flat = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    for size in flat:
        if isinstance(size, fx.Proxy):
            return size.tracer.create_proxy("call_function", zeros, sizes, options)
    return zeros(*sizes, **options)


def _new_zeros(like: torch.Tensor, *sizes: Any, **options: Any) -> Any:
    return torch.zeros(*sizes, **{"dtype": like.dtype, **options})


def _len(value: Any) -> Any:
    return value.tracer.create_proxy("call_function", len, (value,), {}) if isinstance(value, fx.Proxy) else len(value)


def unwrapped(module: nn.Module) -> nn.Module:
    """Without DataParallel and torch.compile, whose prefixes the reader strips."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return _uncompiled(module)


def _uncompiled(module: nn.Module) -> nn.Module:
    if (original := module._modules.get("_orig_mod")) is not None:
        return unwrapped(original)
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _uncompiled(child)
    return module


def input_names(module: nn.Module) -> tuple[str, ...]:
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    required = tuple(each.name for each in positional if each.default is each.empty)
    declared = getattr(module, "input_shapes", None)
    if isinstance(declared, dict) and len(declared) == max(len(required), 1):
        return required if set(required) == set(declared) else tuple(map(str, declared))
    return required if required[1:] else ("input",)


def _hooks(module: nn.Module) -> Iterator[tuple[str, str]]:
    if any(getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS):
        yield "torch.nn", "has a global hook"
    for name, child in module.named_modules():
        if any(getattr(child, kind) for kind in _HOOKS):
            yield name or type(child).__name__, "has a hook (pruning and the older weight_norm add one too)"
    for name, parameter in module.named_parameters():
        if any(getattr(parameter, kind, None) for kind in _GRADIENT_HOOKS):
            yield name, "has a gradient hook"


def _is_dropout(node: fx.Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "").startswith("dropout")


def _is_batch_norm(node: fx.Node) -> bool:
    return node.target is nn.functional.batch_norm


def _is_attention(node: fx.Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "") == "self_attention"


def _argument(node: fx.Node, position: int, name: str) -> object:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name)


def _dropout_is_on(node: fx.Node) -> bool:
    return bool(node.kwargs.get("training", node.kwargs.get("train", node.args[2:] != (False,))))


def _dropout_rate(node: fx.Node) -> object:
    return node.kwargs["p"] if "p" in node.kwargs else node.args[1]


def _outline(graph: fx.Graph) -> list[object]:
    """The graph, but for the flag that tells a dropout or a norm the mode, and fx's own names for constants."""

    def arguments(node: fx.Node) -> str:
        if _is_batch_norm(node) or _is_attention(node):
            return repr(
                (
                    node.args[: 5 + _is_attention(node)],
                    {key: each for key, each in node.kwargs.items() if key != "training"},
                )
            )
        return repr((node.args[0], _dropout_rate(node)) if _is_dropout(node) else (node.args, node.kwargs))

    steps = (f"{getattr(node.target, '__name__', node.target)}{arguments(node)}" for node in graph.nodes)
    return [re.sub(r"_tensor_constant[0-9_]+", "", step) for step in steps]
