"""Recurrent layers and attention: torch's own module where that computes the layer, and else a helper."""

from crossckpt.core.layers import Activation, Recurrent, SelfAttention
from crossckpt.formats.pytorch.script.activations import function_and_settings
from crossckpt.formats.pytorch.script.site import Helper, Site
from crossckpt.formats.pytorch.script.text import bracketed, call, literal

_COLUMN = 32


def recurrent_module(layer: Recurrent, helper: Helper) -> str:
    sizes = (str(layer.input_size), str(layer.hidden_size))
    if layer.is_standard:
        return call(
            f"nn.{layer.cell.upper()}",
            *sizes,
            num_layers=(layer.depth, 1),
            nonlinearity=(layer.activation, "tanh"),
            bias=(layer.biases > 0, True),
            batch_first=(True, False),
            bidirectional=(layer.bidirectional, False),
        )
    options = {
        "num_layers": (layer.depth, 1),
        "bidirectional": (layer.bidirectional, False),
        "biases": (layer.biases, 2),
        "peepholes": (layer.peepholes, False),
        "reset_after": (layer.reset_after, True),
    }
    given = [f"{name}={literal(value)}" for name, (value, default) in options.items() if value != default]
    for name, activation, default in [
        ("activation", layer.candidate_activation, Activation("tanh")),
        ("gate_activation", layer.gate_activation, Activation("sigmoid")),
    ]:
        if activation and activation != default:
            parts = function_and_settings(activation, helper)
            given.append(f"{name}=({', '.join(parts)}{',' * (len(parts) == 1)})")
    return bracketed(f"{helper('Unrolled')}(", [literal(layer.cell), *sizes, *given], ")", _COLUMN)


def attention_module(layer: SelfAttention) -> str | None:
    """None where no module of torch has these tensors."""
    bias = (layer.bias, True)
    if _has_stock_tensors(layer):
        options = {"dropout": (layer.dropout, 0), "bias": bias, "batch_first": (True, False)}
        return call("nn.MultiheadAttention", str(layer.width), str(layer.heads), **options)
    if layer.packed:
        return None
    sizes = dict.fromkeys(["query", "key", "value"], (layer.in_features, layer.width))
    sizes["out_proj"] = (layer.width, layer.out_features)
    linears = [f'"{name}": {call("nn.Linear", *map(str, each), bias=bias)}' for name, each in sizes.items()]
    return bracketed("nn.ModuleDict({", linears, "})", _COLUMN)


def attention(layer: SelfAttention, site: Site) -> str:
    x = site.x
    if site.module and _has_stock_tensors(layer) and not layer.causal and not layer.masked:
        return f"{site.module}({x}, {x}, {x}, need_weights=False)[0]"
    prefixes = [role.removesuffix("weight") for role in layer.tensor_specs() if role.endswith("weight")]
    pairs = [f"({site.tensors[each + 'weight']}, {site.tensors.get(each + 'bias')})" for each in prefixes]
    arguments = [x, str(layer.heads), *[bracketed("[", pairs, "]", 16)] * layer.projects, *site.mask]
    arguments += ["causal=True"] * layer.causal
    arguments += [f"dropout={literal(layer.dropout)}", "training=self.training"] * bool(layer.dropout)
    return bracketed(f"{site.helper('self_attention')}(", arguments, ")", _COLUMN)


def _has_stock_tensors(layer: SelfAttention) -> bool:
    return layer.packed and layer.projects and layer.in_features == layer.width == layer.out_features
