"""Random networks: a few layers on images, sequences or volumes, then a few on vectors, with branches."""

import random

from crossckpt.core import layers
from crossckpt.core.layers import Activation, Window
from crossckpt.core.network import Input, Network, Node, Output

ACTIVATIONS = [
    *map(Activation, ["relu", "tanh", "sigmoid", "softplus", "softsign", "selu", "swish", "mish", "gelu", "gelu_tanh"]),
    Activation("leaky_relu", 0.01),
    Activation("elu", 1.0),
    Activation("clip", -0.5, 1.0),
    Activation("hard_sigmoid", 0.2, 0.5),
]


def per_axis(draw, spatial, low, high):
    return tuple(draw.randint(low, max(low, min(high, size))) for size in spatial)


def pairs(draw, spatial, most):
    return tuple((draw.randint(0, most), draw.randint(0, most)) for _ in spatial)


def window(draw, spatial, *, is_pool=False):
    kernel = per_axis(draw, spatial, 1, 3)
    fits = [1 if is_pool or 2 * each - 1 > size else 2 for each, size in zip(kernel, spatial, strict=True)]
    even = tuple((pad, pad) for pad in per_axis(draw, [each // 2 for each in kernel], 0, 1))
    padding = draw.choice([even, even, "same", even if is_pool else pairs(draw, spatial, 2)])
    return Window(kernel, per_axis(draw, kernel, 1, 2), per_axis(draw, fits, 1, 2), padding)


def on_images(draw, shape):
    channels, *spatial = shape
    groups = draw.choice([1, 1, *(each for each in range(2, channels + 1) if channels % each == 0)])
    ones, no_pads = (1,) * len(spatial), ((0, 0),) * len(spatial)
    return [
        lambda: layers.Conv(channels, groups * draw.randint(1, 3), window(draw, spatial), groups, draw.random() < 0.5),
        lambda: layers.Conv(channels, draw.randint(2, 5), window(draw, spatial)),
        lambda: layers.Pool(draw.choice(["max", "average"]), window(draw, spatial, is_pool=True), draw.random() < 0.5),
        lambda: layers.BatchNorm(channels, 1e-3),
        lambda: layers.ConvTranspose(
            channels,
            draw.randint(2, 5),
            Window(per_axis(draw, spatial, 1, 3), per_axis(draw, spatial, 1, 2), ones, no_pads),
        ),
        lambda: layers.ZeroPad(pairs(draw, spatial, 2)),
        lambda: layers.Crop(pairs(draw, spatial, int(min(spatial) > 2))),
        lambda: layers.Upsample(per_axis(draw, spatial, 1, 2)),
        lambda: layers.PRelu(channels),
        lambda: layers.Permute(tuple(draw.sample(range(1, len(shape) + 1), len(shape)))),
    ]


def on_sequences(draw, shape):
    width = shape[-1]

    def recurrent(cell):
        return layers.Recurrent(cell, width, draw.randint(2, 5), draw.randint(1, 2), draw.random() < 0.5, biases=1)

    return [
        lambda: recurrent("lstm"),
        lambda: recurrent(draw.choice(["gru", "rnn"])),
        lambda: layers.Recurrent("lstm", width, draw.randint(2, 5), biases=1, peepholes=True),
        lambda: layers.Dense(width, draw.randint(2, 5)),
        lambda: layers.SelfAttention(width, 2, draw.randint(2, 5), draw.randint(2, 5), bias=draw.random() < 0.5),
        lambda: layers.LayerNorm((width,), 1e-3),
    ]


def on_vectors(draw, shape):
    (width,) = shape
    return [
        lambda: layers.Dense(width, draw.randint(2, 5), draw.random() < 0.5),
        lambda: layers.BatchNorm(width, 1e-3),
        lambda: layers.Dropout(0.25),
        lambda: layers.LayerNorm((width,), 1e-3),
        lambda: layers.ScaleShift(-0.5, 0.25),
        lambda: layers.Slice(1, int(width > 2)),
        layers.L2Normalize,
        layers.Softmax,
    ]


def network_of(seed):
    draw = random.Random(seed)
    kind = draw.choice(["image", "vector", "sequence", "image", "line", "volume", "indices"])
    rank = {"image": 3, "vector": 1, "sequence": 2, "line": 2, "volume": 4, "indices": 1}[kind]
    start = Input("input", tuple(draw.sample(range(2, 7), rank)), "int64" if kind == "indices" else "float32")
    nodes, shapes = [], {"input": start.shape}

    def add(layer, *sources):
        sources = sources or (list(shapes)[-1],)
        nodes.append(Node.of(f"n{len(nodes)}", layer, *sources))
        shapes[nodes[-1].name] = layer.output_shape(tuple(shapes[name] for name in sources))

    def stage(choices, least):
        first = len(shapes) - 1
        for _ in range(draw.randint(least, 3)):
            add(draw.choice(choices(draw, shapes[list(shapes)[-1]]))())
            if draw.random() < 0.5:
                add(draw.choice(ACTIVATIONS))
            *earlier, last = list(shapes)[first:]
            alike = [name for name in earlier if shapes[name] == shapes[last]]
            if alike and draw.random() < 0.5:
                joins = [layers.Elementwise(each) for each in ("add", "subtract", "multiply", "average", "max")]
                add(draw.choice([layers.Concat(), *joins]), last, draw.choice(alike))

    if kind == "indices":
        add(layers.Embedding(7, draw.randint(2, 5)))
    if kind in ("sequence", "indices"):
        stage(on_sequences, 1)
        add(draw.choice([layers.Select(1, -1), layers.Flatten(), layers.Select(1, 0)]))
    elif kind != "vector":
        stage(on_images, 1)
        add(draw.choice([layers.Flatten(), layers.GlobalPool("average"), layers.GlobalPool("max")]))
    stage(on_vectors, 0)
    add(layers.Dense(shapes[list(shapes)[-1]][0], 3))
    return Network((start,), tuple(nodes), (Output("output", nodes[-1].name),))
