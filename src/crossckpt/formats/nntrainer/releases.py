"""What each release of nntrainer has. 0.6 is what the main branch calls itself."""

from crossckpt.core.errors import UsageError

Release = tuple[int, int]

V0_3, V0_4, V0_5, V0_6 = (0, 3), (0, 4), (0, 5), (0, 6)

# The first release with a layer type, a key or an activation. What is not listed is in all of them.
SINCE: dict[str, Release] = {
    **dict.fromkeys(["bias_decay", "clip_grad_by_norm", "dilation", "disable_bias", "torch_ref", "weight_decay"], V0_4),
    **dict.fromkeys(["conv1d", "identity", "layer_normalization", "leaky_relu", "reshape", "step"], V0_4),
    # 0.3 has these too, with other keys, other formulas, or an order in the file that is not known.
    **dict.fromkeys(["addition", "concat", "dropout", "embedding", "gru", "input_layers", "lstm", "rnn", "axis"], V0_4),
    **dict.fromkeys(["attention", "multi_head_attention", "reduce_mean", "shared_from", "split"], V0_4),
    "swish": V0_5,
    **dict.fromkeys(["add", "multiply", "negative", "reduce_sum", "slice", "subtract", "upsample2d"], V0_6),
    **dict.fromkeys(["causal_mask", "scaled_dot_product"], V0_6),
    **dict.fromkeys(["elu", "gelu", "mish", "selu", "sigmoid_gelu", "softplus", "tanh_gelu"], V0_6),
    **dict.fromkeys(["adamw", "cosine", "linear"], V0_6),
}


def parse(text: str) -> Release:
    for release in (V0_3, V0_4, V0_5, V0_6):
        if text.lower().removeprefix("v") in (show(release), show(release) + ".0"):
            return release
    raise UsageError(f"nntrainer@{text}: expected the release 0.3, 0.4, 0.5 or 0.6, found {text!r}.")


def show(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def has(release: Release, feature: str) -> bool:
    return SINCE.get(feature, V0_3) <= release
