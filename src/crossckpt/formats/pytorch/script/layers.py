"""Each layer as torch spells it: a module for one with tensors, and a function call for the rest."""

from collections.abc import Collection

from crossckpt.core import layers
from crossckpt.core.layers import Layer
from crossckpt.core.shapes import Shape
from crossckpt.formats.pytorch.script import sequence, spatial
from crossckpt.formats.pytorch.script.activations import activation
from crossckpt.formats.pytorch.script.site import Helper, InexpressibleError, Site
from crossckpt.formats.pytorch.script.text import call, literal

_OPERATORS = {"add": " + ", "average": " + ", "subtract": " - ", "multiply": " * "}
_CONTAINER = "nn.Module()"


def constructor(layer: Layer, shape: Shape, helper: Helper) -> str:
    match layer:
        case layers.Dense():
            return call("nn.Linear", str(layer.in_features), str(layer.out_features), bias=(layer.bias, True))
        case layers.Embedding():
            return call("nn.Embedding", str(layer.rows), str(layer.width), padding_idx=(layer.padding_index, None))
        case layers.PRelu():
            return _CONTAINER if layer.shape else call("nn.PReLU", str(layer.slopes))
        case layers.LayerNorm():
            options = {"eps": (layer.epsilon, 1e-5), "elementwise_affine": (layer.affine, True)}
            return call("nn.LayerNorm", literal(layer.shape), **options, bias=(layer.bias, True))
        case layers.Conv():
            return spatial.conv_module(layer, helper)
        case layers.ConvTranspose():
            return spatial.transposed_module(layer)
        case layers.BatchNorm():
            n = spatial.spatial_rank(max(len(shape) - 1, 1), "batch norm")
            name = f"nn.BatchNorm{n}d" if layer.unbiased else helper(f"BiasedBatchNorm{n}d")
            options = {"eps": (layer.epsilon, 1e-5), "momentum": (layer.momentum, 0.1)}
            return call(name, str(layer.channels), **options, affine=(layer.affine, True))
        case layers.Recurrent():
            return sequence.recurrent_module(layer, helper)
        case layers.SelfAttention():
            return sequence.attention_module(layer) or _CONTAINER
    raise InexpressibleError("has no torch module")


def roles_made_by(source: str, layer: Layer) -> Collection[str]:
    """The tensors that a layer's constructor makes. The script declares the others itself."""
    if source == _CONTAINER:
        return ()
    return ["weight"] if isinstance(layer, layers.Embedding) else list(layer.tensor_specs())


def expression(layer: Layer, site: Site) -> str:
    if spelled := _with_tensors(layer, site) or _over_space(layer, site) or _rearranging(layer, site):
        return spelled
    x = site.x
    match layer:
        case layers.Activation():
            return activation(layer, x, site.helper)
        case layers.Softmax():
            return f"F.{'log_softmax' if layer.log else 'softmax'}({x}, dim={layer.axis})"
        case layers.Dropout():
            by_channel = layer.whole_channels and len(site.shape) > 1
            suffix = f"{spatial.spatial_rank(len(site.shape) - 1, 'channel dropout')}d" if by_channel else ""
            return f"F.dropout{suffix}({x}, {literal(layer.rate)}, self.training)"
        case layers.StopGradient():
            return f"{x}.detach()"
        case layers.ScaleShift():
            shift = f" {'-' if layer.shift < 0 else '+'} {literal(abs(layer.shift))}" if layer.shift else ""
            return x + f" * {literal(layer.scale)}" * (layer.scale != 1) + shift
        case layers.L2Normalize():
            axes = layer.axes or tuple(range(1, len(site.shape) + 1))
            return call("F.normalize", x, dim=(axes if axes[1:] else axes[0], 1), eps=(layer.epsilon, 1e-12))
        case layers.Elementwise(kind="max"):
            return call(site.helper("maximum"), *site.inputs)
        case layers.Elementwise():
            joined = _OPERATORS[layer.kind].join(site.inputs)
            return f"({joined}) / {len(site.inputs)}" if layer.kind == "average" and site.inputs[1:] else joined
        case layers.MaskOf():
            return call(site.helper("mask_of"), x, literal(layer.value))
        case layers.ApplyMask():
            return call(site.helper("apply_mask"), *site.inputs)
        case layers.LastStep():
            return call(site.helper("last_step"), *site.inputs)
    raise InexpressibleError("has no torch function")


def _with_tensors(layer: Layer, site: Site) -> str | None:
    x, weights = site.x, [site.tensors[role] for role in layer.tensor_specs()]
    by_module = site.module and call(site.module, x)
    match layer:
        case layers.Dense():
            return by_module or call("F.linear", x, *weights)
        case layers.Embedding(bias=True):
            return call(site.helper("embedding_with_bias"), x, *weights, padding_idx=(layer.padding_index, None))
        case layers.Embedding():
            return by_module or call("F.embedding", x, *weights, padding_idx=(layer.padding_index, None))
        case layers.PRelu() if layer.shape:
            return call(site.helper("prelu_by_element"), x, *weights)
        case layers.PRelu():
            return by_module or call("F.prelu", x, *weights)
        case layers.LayerNorm():
            return by_module or call("F.layer_norm", x, literal(layer.shape), *weights, eps=(layer.epsilon, 1e-5))
        case layers.BatchNorm() if layer.axis % (len(site.shape) + 1) != 1:
            return f"{site.module}({x}.transpose(1, {layer.axis})).transpose(1, {layer.axis})"
        case layers.BatchNorm():
            return by_module
        case layers.Conv():
            return spatial.conv(layer, site)
        case layers.ConvTranspose():
            return spatial.transposed(layer, site)
        case layers.Recurrent():
            return f"{call(str(site.module), x, *site.mask)}[0]"
        case layers.SelfAttention():
            return sequence.attention(layer, site)
    return None


def _over_space(layer: Layer, site: Site) -> str | None:
    match layer:
        case layers.Pool():
            return spatial.pool(layer, site)
        case layers.GlobalPool():
            return spatial.global_pool(layer, site)
        case layers.ZeroPad():
            return spatial.padded(site.x, layer.padding)
        case layers.Crop():
            return spatial.padded(site.x, layer.cropping, -1)
        case layers.Upsample():
            return spatial.upsample(layer, site)
        case layers.SpaceToDepth():
            function = site.helper("space_to_depth_by_cell") if layer.cells_first else "F.pixel_unshuffle"
            return call(function, site.x, str(layer.block))
        case layers.LocalResponseNorm():
            return spatial.response_norm(layer, site)
    return None


def _rearranging(layer: Layer, site: Site) -> str | None:
    x, rank = site.x, len(site.shape) + 1
    match layer:
        case layers.Flatten():
            return f"{x}.flatten(1)" if site.shape else f"{x}.unsqueeze(1)"
        case layers.Reshape():
            return call(f"{x}.reshape", f"{x}.size(0)", *map(str, layer.shape))
        case layers.Permute():
            return call(f"{x}.permute", "0", *map(str, layer.axes))
        case layers.Select():
            return f"{x}[{':, ' * (layer.axis % rank)}{layer.index}]"
        case layers.Slice():
            return f"{x}[{':, ' * (layer.axis % rank)}{layer.start or ''}:{'' if layer.stop is None else layer.stop}]"
        case layers.Concat():
            return f"torch.cat([{', '.join(site.inputs)}], dim={layer.axis})"
    return None
