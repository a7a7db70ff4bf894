"""The script's `Model` class."""

import collections
from collections.abc import Callable, Collection, Mapping

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.layers import Activation, BatchNorm
from crossckpt.core.names import UniqueNames
from crossckpt.core.network import Network, Node
from crossckpt.formats.pytorch.identifiers import identifier
from crossckpt.formats.pytorch.placement import Placement
from crossckpt.formats.pytorch.script.helpers import LAYER_HELPERS
from crossckpt.formats.pytorch.script.layers import constructor, expression, roles_made_by
from crossckpt.formats.pytorch.script.site import InexpressibleError, Site
from crossckpt.formats.pytorch.script.text import WIDTH, block, bracketed, literal, wrapped
from crossckpt.formats.pytorch.script.tree import ModuleTree

_GLOBALS = ("self", "torch", "nn", "F", "logits", "getattr", "float", *LAYER_HELPERS)
_LONGEST_NESTED_CALL = WIDTH // 2


class ModelClass:
    """`with_logits` names the outputs whose loss wants the values before their last layer."""

    def __init__(
        self, placement: Placement, keys: Mapping[str, str], prefix: str, with_logits: Collection[str]
    ) -> None:
        assert placement.checkpoint.network is not None
        self._checkpoint, self._modules = placement.checkpoint, placement.modules
        self._network: Network = placement.checkpoint.network
        self._keys, self._prefix, self._with_logits = keys, prefix, with_logits
        self._shapes = self._network.shapes()
        self._helpers: set[str] = set()
        self._problems: dict[str, str] = {}
        owners = {path: node for node in self._network.nodes if (path := self._modules.get(node.name))}
        constructors = {path: self._spelled(node, self._constructor) for path, node in owners.items()}
        roles = {path: roles_made_by(constructors[path], node.layer) for path, node in owners.items()}
        self._tree = ModuleTree(keys, constructors, roles)
        dtypes = {tensor.dtype for tensor in self._checkpoint.tensors.values() if tensor.is_float}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else "float32"

    def definitions(self, name: str = "Model", docstring: str = "") -> list[str]:
        """The helpers that it needs, and then the class."""
        network = self._network
        methods = [self._init(), self._forward(), *self._train(), *self._load_state_dict()]
        if self._problems:
            listing = "".join(f"\n  {name!r} {problem}" for name, problem in self._problems.items())
            raise UnsupportedError(f"PyTorch cannot express these layers. Convert to a bundle instead:{listing}")
        ends = [
            "# One row of each input, with None for a size that is free.",
            f"input_shapes = {wrapped({each.name: each.shape for each in network.inputs}, 20)}",
            f"output_names = {wrapped([each.name for each in network.outputs], 20)}",
        ]
        model = block(f"class {name}(nn.Module)", ["\n\n".join(filter(None, [docstring, "\n".join(ends), *methods]))])
        return [*(source for helper, source in LAYER_HELPERS.items() if helper in self._helpers), model]

    def _init(self) -> str:
        lines = ["super().__init__()", *self._tree.declarations(self._checkpoint)]
        if self._dtype != "float32":
            lines.append(f"self.to(torch.{self._dtype})")
        return block("def __init__(self)", [*lines, *["self.train()"] * bool(self._train())])

    def _train(self) -> list[str]:
        norms = (node for node in self._network.nodes if isinstance(node.layer, BatchNorm))
        paths = [self._modules[node.name] for node in norms if getattr(node.layer, "frozen_statistics", False)]
        lines = [f"{self._tree.reference(path)}.eval()" for path in dict.fromkeys(paths)]
        body = ["super().train(mode)", "# These keep their statistics in training too.", *lines, "return self"]
        return [block("def train(self, mode=True)", body)] if paths else []

    def _load_state_dict(self) -> list[str]:
        if all(name == key for name, key in self._keys.items()):
            return []
        body = [
            '"""Also takes the keys that the run had under DataParallel or torch.compile."""',
            f'names = [key.removeprefix({literal(self._prefix)}).replace("_orig_mod.", "") for key in state_dict]',
            "return super().load_state_dict(dict(zip(names, state_dict.values())), *args, **kwargs)",
        ]
        return [block("def load_state_dict(self, state_dict, *args, **kwargs)", body)]

    def _forward(self) -> str:
        network, taken = self._network, UniqueNames(_GLOBALS)
        deferred = {each.node for each in network.outputs if each.name in self._with_logits}
        readers = collections.Counter(name for node in network.nodes for name in node.inputs)
        readers.update(each.node for each in network.outputs if each.name not in self._with_logits)
        # A deferred layer runs in the return statement, and here as well only if something else reads it.
        nodes = [node for node in network.nodes if node.name not in deferred or readers[node.name]]
        readers.update(node.inputs[0] for node in nodes if node.name in deferred)
        variables = {
            each.name: taken.claim(identifier(each.name) if network.inputs[1:] else "x") for each in network.inputs
        }
        arguments = ["self", *variables.values(), *["logits=False"] * bool(deferred)]
        casts = [variables[each.name] for each in network.inputs if each.dtype == "float32" != self._dtype]
        statements = [(variable, f"{variable}.to(torch.{self._dtype})") for variable in casts]

        previous: str | None = None
        for node in nodes:
            readers.subtract(node.inputs)
            inputs = [variables[name] for name in node.inputs]
            spent = next((variables[name] for name in node.inputs if not readers[name]), None)
            variables[node.name] = spent or taken.claim("branch")
            is_next = spent and node.inputs == (previous,) and isinstance(node.layer, Activation)
            if is_next and len(statements[-1][1]) < _LONGEST_NESTED_CALL:
                inputs = [statements.pop()[1]]
            statements.append((variables[node.name], self._expression(node, inputs)))
            previous = node.name

        results = []
        for output in network.outputs:
            if output.name in self._with_logits:
                node = network.node_of(output.name)
                before = variables[node.inputs[0]]
                results.append(f"{before} if logits else {self._expression(node, [before])}")
            else:
                results.append(variables[output.node])
        lines = [f"{variable} = {value}" for variable, value in statements if variable != value]
        returned = bracketed("(", results, ")", 16) if results[1:] else results[0]
        return block(f"def forward({', '.join(arguments)})", [*lines, f"return {returned}"])

    def _constructor(self, node: Node) -> str:
        return constructor(node.layer, self._shapes[node.inputs[0]], self._helper)

    def _expression(self, node: Node, inputs: list[str]) -> str:
        module = self._tree.reference(self._modules[node.name]) if node.name in self._modules else None
        tensors = {role: self._tree.reference(name) for role, name in node.tensors.items()}
        site = Site(inputs, self._shapes[node.inputs[0]], module, tensors, self._helper)
        return self._spelled(node, lambda node: expression(node.layer, site))

    def _spelled(self, node: Node, spell: Callable[[Node], str]) -> str:
        try:
            return spell(node)
        except InexpressibleError as error:
            self._problems[node.name] = f"({type(node.layer).__name__}) {error}"
            return "None"

    def _helper(self, name: str) -> str:
        self._helpers.add(name)
        return name
