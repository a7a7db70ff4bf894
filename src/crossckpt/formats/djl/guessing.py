"""Lines of YAML for a file's blocks, from their tensors and shapes. A comment marks each thing that is a guess."""

import math
from collections.abc import Sequence
from typing import Any

from crossckpt.containers.network_yaml.writer import Line, write_lines
from crossckpt.formats.djl.naming import role_of
from crossckpt.formats.djl.records import BARE, SEQUENTIAL, BlockRecord, Dialect, Sizes

_WIDEST_STRIDE = 8


def arch_advice(dialect: Dialect) -> str:
    """What to pass as --arch, for a message that says that one is needed."""
    blocks = [block for block in dialect.blocks if block.kind != SEQUENTIAL]
    # Before DJL 0.19 a SequentialBlock leaves a bare record.
    blocks = blocks[dialect.blocks[0].kind == BARE :]
    better = "DJL's printed block also serves as --arch, and the helper (`crossckpt djl-helper`) saves the network."
    if sizes := _mlp_sizes(blocks):
        doubt = " The file cannot tell the activations: mlp: means ReLU." if len(sizes) > 2 else ""
        return f"The shapes suggest --arch mlp:{','.join(map(str, sizes))} (a guess).{doubt} {better}"
    following = [block.row_shape for block in blocks[1:]]
    lines = [
        weighted_line(block, after) if block.kind != BARE else bare_line(block.row_shape, after)
        for block, after in zip(blocks, [*following, None], strict=True)
    ]
    pairs = zip(blocks, following, strict=False)
    is_chain = not any(block.kind == BARE and _grows(block.row_shape, after) for block, after in pairs)
    if None in lines or not is_chain or len(dialect.blocks[0].input_shapes) > 1:
        return f"It has blocks that the shapes do not explain. Describe the network for --arch. {better}"
    text = write_lines({"input": dialect.row_shape} if dialect.row_shape else {}, filter(None, lines))
    return (
        "The file cannot tell activations, strides, pooling or branches. Check each guess below against the Java code, "
        f"save it as net.yaml, and pass --arch net.yaml. {better}\n\n{text}"
    )


def _grows(before: Sizes | None, after: Sizes | None) -> bool:
    """No guess for a block without tensors gives more values than it takes, so the next block reads another."""
    return before is not None and after is not None and math.prod(after) > math.prod(before)


def _mlp_sizes(blocks: Sequence[BlockRecord]) -> list[int] | None:
    layers = list(blocks[bool(blocks) and blocks[0].kind == BARE :])
    dense, between = layers[::2], layers[1::2]
    is_dense = all(
        block.kind == "Linear" and len(block.stored) == 2 and len(block.row_shape or ()) == 1 for block in dense
    )
    if len(layers) % 2 == 0 or not is_dense or any(block.kind != BARE for block in between):
        return None
    shapes = [block.stored[0].shape for block in dense]
    return [shapes[0][-1], *(shape[0] for shape in shapes)] if all(len(shape) == 2 for shape in shapes) else None


def weighted_line(block: BlockRecord, after: Sizes | None) -> Line | None:
    """`after` is the shape of one row of the block's output, where that is known."""
    shapes = {role_of(each.name or ""): each.shape for each in block.stored}
    weight = shapes.get("weight", ())
    no_bias = {} if "bias" in shapes else {"bias": False}
    if block.kind == "Linear" and len(weight) == 2:
        return Line("dense", {"out_features": weight[0], **no_bias})
    if block.kind in ("Conv1d", "Conv2d", "Conv3d"):
        before = block.row_shape or (weight[1],)
        groups = {"groups": before[0] // weight[1]} if weight[1] and before[0] > weight[1] else {}
        window = _conv_window(weight[2:], before[1:], (after or ())[1:])
        settings = {"out_channels": weight[0], "kernel": weight[2:], **window, **groups, **no_bias}
        return Line("conv", settings, "guess: stride, padding and dilation are the simplest that fit the shapes")
    if block.kind == "BatchNorm":
        settings = {} if weight else {"affine": False}
        axes = [axis for axis, size in enumerate(block.row_shape or (), 1) if (size,) == shapes["running_mean"]]
        detail = "guess: the first axis that fits, and DJL's default epsilon (1e-5) and momentum (0.9 there, 0.1 here)"
        return Line("batch_norm", settings | ({"axis": axes[0]} if axes and axes[0] != 1 else {}), detail)
    if block.kind == "LayerNorm":
        return Line("layer_norm", {"shape": weight}, "guess: DJL's default epsilon (1e-5)")
    if block.kind in ("Embedding", "IdEmbedding") and len(weight) == 2:
        return Line("embedding", {"rows": weight[0], "width": weight[1]})
    if block.kind in ("LSTM", "GRU", "RNN") and "weight_hh_l0" in shapes:
        return _recurrent_line(block.kind, shapes)
    return Line("prelu") if block.kind == "Prelu" else None


def bare_line(before: Sizes | None, after: Sizes | None) -> Line:
    if before is None or after is None or before == after:
        return Line("relu", comment="guess: any activation, a dropout, or the start of branches")
    if after == (math.prod(before),):
        return Line("flatten")
    if len(before) == 2 and after == before[1:]:
        return Line("select", {"axis": 1, "index": -1}, "guess: the last time step")
    if after == before[:1]:
        return Line("global_avg_pool", comment="guess: or global_max_pool")
    if len(before) == len(after) > 1 and before[0] == after[0]:
        return Line("max_pool", pool_window(before, after) or {"kernel": 2}, "guess: kind, kernel, stride and padding")
    return Line("reshape", {"shape": after}, "guess: something gives this shape")


def pool_window(before: Sizes, after: Sizes) -> dict[str, Any] | None:
    """Windows that neither overlap nor are padded, if such give this output."""
    pairs = list(zip(before[1:], after[1:], strict=False))
    kernel = [next((k for k in range(1, min(size, 64) + 1) if size // k == out), None) for size, out in pairs]
    return {"kernel": kernel} if kernel and None not in kernel and set(kernel) != {1} else None


def _conv_window(kernel: Sizes, before: Sizes, after: Sizes) -> dict[str, Any]:
    if not len(kernel) == len(before) == len(after):
        return {}
    fits = [
        next(
            (
                (stride, pad)
                for stride in range(1, _WIDEST_STRIDE + 1)
                for pad in (0, width // 2, *range(1, min(width, 64)))
                if (size + 2 * pad - width) // stride + 1 == out and pad <= width // 2
            ),
            (1, 0),
        )
        for width, size, out in zip(kernel, before, after, strict=True)
    ]
    stride, padding = zip(*fits, strict=True)
    return ({"stride": stride} if set(stride) != {1} else {}) | ({"padding": padding} if any(padding) else {})


def _recurrent_line(kind: str, shapes: dict[str, Sizes]) -> Line:
    both_ways = "weight_hh_l0_reverse" in shapes
    depth = sum(role.startswith("weight_hh") for role in shapes) // (1 + both_ways)
    settings: dict[str, Any] = {"hidden_size": shapes["weight_hh_l0"][-1]}
    settings |= {"depth": depth} if depth > 1 else {}
    settings |= {"bidirectional": True} if both_ways else {}
    settings |= {} if "bias_ih_l0" in shapes else {"biases": 0}
    if kind == "RNN":
        return Line("rnn", settings | {"activation": "tanh"}, "guess: tanh or relu, and batch first")
    return Line(kind.lower(), settings, "guess: DJL's defaults of batch first and no dropout")
