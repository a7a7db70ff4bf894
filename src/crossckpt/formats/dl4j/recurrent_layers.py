"""Recurrent layers, their wrappers, and attention. The core has time before features, and DL4J by default after."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from crossckpt.core import layers as core
from crossckpt.core.layout import Layout
from crossckpt.formats.dl4j.activations import activation_layers
from crossckpt.formats.dl4j.conf import Conf, NotHandledError
from crossckpt.formats.dl4j.parts import Decoded, Flow, Part, Site, Stored, swap_time

# DL4J's blocks are candidate, forget, output, input. Its peepholes are forget, output, input.
_GATES = (3, 1, 0, 2)
_PEEPHOLES = (2, 0, 1)
_JOINS: dict[str, core.Layer] = {
    "CONCAT": core.Concat(axis=-1),
    "ADD": core.Elementwise("add"),
    "MUL": core.Elementwise("multiply"),
    "AVERAGE": core.Elementwise("average"),
}
_LAST_STEP = core.Select(1, -1)


def wrapped(site: Site, wrappers: Sequence[Conf], codec: Callable[[Site], Decoded]) -> Decoded:
    """A layer inside any of Bidirectional, LastTimeStep and MaskZeroLayer."""
    by_kind = {site.at(each).kind: each for each in wrappers}
    if codec is _recurrent and len(by_kind) == len(wrappers) and "TimeDistributed" not in by_kind:
        return _recurrent(site, by_kind)
    if list(by_kind) == ["LastTimeStep"] and (inner := codec(site)).flow == Flow(2):
        last = Part(_LAST_STEP, "_last", rank=2)
        return Decoded([*inner.parts, *swap_time(not site.channels_last), last], inner.stored, Flow(1))
    raise NotHandledError(f"{site.kind} inside {' and '.join(by_kind)}")


def _recurrent(site: Site, wrappers: dict[str, Conf] | None = None) -> Decoded:
    wrappers = wrappers or {}
    site.flow.require(2, site.kind)
    join, directions = _directions(site, wrappers.get("Bidirectional"))
    masking, swap = wrappers.get("MaskZeroLayer"), swap_time(not site.channels_last)
    masks = [Part(core.MaskOf(masking.number("maskingValue", 0.0)), "_mask", aside=True)] if masking else []
    layer = _cell(site, bidirectional=join is not None, masked=bool(masks))
    # DL4J drops from the input in its own layout, after it has found the mask.
    dropping = [*swap, *dropout, *swap] if (dropout := site.dropout()) else []
    cell = Part(layer, reads=(None, *masks))
    parts = [*swap, *masks, *dropping, cell]
    stored = tuple(each for key, suffix in directions for each in _stored(layer, key, suffix))

    order = [kind for kind in wrappers if kind != "MaskZeroLayer"]
    halves = [
        Part(core.Slice(2, start, start + layer.hidden_size), name, (cell,))
        for start, name in [(0, "_forward"), (layer.hidden_size, "_backward")]
    ]
    if join and order == ["Bidirectional", "LastTimeStep"]:
        if masks:
            raise NotHandledError("a MaskZeroLayer together with a LastTimeStep inside Bidirectional")
        # Each direction gives its own last step, which for the backward one is the first.
        ends = (Part(_LAST_STEP, "_last", (halves[0],)), Part(core.Select(1, 0), "_first", (halves[1],)))
        return Decoded([*parts, *halves, *ends, Part(join, "_join", ends)], stored, Flow(1))
    if isinstance(join, core.Elementwise):
        parts += [*halves, Part(join, "_join", tuple(halves))]
    if "LastTimeStep" in wrappers:
        last = Part(core.LastStep() if masks else _LAST_STEP, "_last", (None, *masks), rank=2)
        return Decoded([*parts, last], stored, Flow(1))
    return Decoded([*parts, *swap], stored, Flow(2))


def _directions(site: Site, wrapper: Conf | None) -> tuple[core.Layer | None, list[tuple[str, str]]]:
    """What joins the directions, and for each the pattern of DL4J's keys and the suffix of the core's roles."""
    if site.kind == "GravesBidirectionalLSTM":
        if wrapper:
            raise NotHandledError("GravesBidirectionalLSTM inside Bidirectional")
        return _JOINS["ADD"], [("{}F", "_l0"), ("{}B", "_l0_reverse")]
    if wrapper is None:
        return None, [("{}", "_l0")]
    mode = wrapper.get("mode", str)
    if mode not in _JOINS or _unnamed(wrapper.child("fwd").raw) != _unnamed(wrapper.child("bwd").raw):
        raise NotHandledError(f"Bidirectional in the mode {mode} with directions that differ")
    return _JOINS[mode], [("f{}", "_l0"), ("b{}", "_l0_reverse")]


def _unnamed(layer: object) -> object:
    """The settings that decide a direction's outputs."""
    if not isinstance(layer, dict):
        return layer
    keys = ("@class", "nin", "nout", "activationFn", "gateActivationFn", "maskingValue", "hasLayerNorm")
    return [layer.get(key) for key in keys], _unnamed(layer.get("underlying") or layer.get("layer"))


def _cell(site: Site, bidirectional: bool, masked: bool) -> core.Recurrent:
    conf, is_lstm = site.conf, site.kind != "SimpleRnn"
    if conf.get("hasLayerNorm", bool, False):
        raise NotHandledError("SimpleRnn with hasLayerNorm")
    function = _function(conf.child("activationFn"))
    gate = _function(conf.child("gateActivationFn")) if is_lstm and conf.has("gateActivationFn") else None
    plain: dict[core.Activation, Literal["tanh", "relu"]] = {core.Activation(kind): kind for kind in ("tanh", "relu")}
    return core.Recurrent(
        "lstm" if is_lstm else "rnn",
        conf.count("nin"),
        conf.count("nout"),
        bidirectional=bidirectional,
        biases=1,
        activation=plain.get(function, function),
        gate_activation=None if gate == core.Activation("sigmoid") else gate,
        peepholes=site.kind.startswith("Graves"),
        masked=masked,
    )


def _function(conf: Conf) -> core.Activation:
    match activation_layers(conf):
        case ():
            return core.Activation("identity")
        case (core.Activation() as only,):
            return only
        case (core.Activation(kind="tanh"), core.Activation(kind="relu")):
            return core.Activation("rectified_tanh")
    raise NotHandledError(f"{conf.java_class.rpartition('.')[2]} inside a recurrent layer")


def _stored(layer: core.Recurrent, key: str, suffix: str) -> Iterator[Stored]:
    def gates(*columns: int) -> Layout:
        if layer.cell == "rnn":
            return Layout.stored(layer.hidden_size, *columns)
        return Layout.stored(4 * layer.hidden_size, *columns).reorder_gates(*_GATES)

    yield Stored(key.format("W"), f"weight_ih{suffix}", gates(layer.input_size), "weight")
    yield Stored(key.format("RW"), f"weight_hh{suffix}", gates(layer.hidden_size), "weight")
    if layer.peepholes:
        # They are the last three columns of a column-major matrix, and so lie together at its end.
        layout = Layout.stored(3, layer.hidden_size).reorder_gates(*_PEEPHOLES)
        yield Stored(key.format("RW"), f"weight_peephole{suffix}", layout, "weight")
    yield Stored(key.format("b"), f"bias_ih{suffix}", gates(), "bias")


def _self_attention(site: Site) -> Decoded:
    site.flow.require(2, site.kind)
    conf, inputs, swap = site.conf, site.conf.count("nin"), swap_time()
    if not conf.get("projectInput", bool, False):
        layer = core.SelfAttention(inputs, 1, inputs, inputs, bias=False, projects=False)
        return Decoded([*swap, Part(layer), *swap], flow=Flow(2))
    layer = core.SelfAttention(inputs, conf.count("nheads"), conf.count("headSize"), conf.count("nout"), bias=False)
    projections = {"Wq": "query", "Wk": "key", "Wv": "value"}
    stored = [
        Stored(key, f"{role}.weight", Layout.stored(layer.width, inputs), "weight") for key, role in projections.items()
    ]
    out = Stored("Wo", "out_proj.weight", Layout.stored(layer.width, layer.out_features).transpose(1, 0), "weight")
    return Decoded([*swap, Part(layer), *swap], (*stored, out), Flow(2))


LAYERS: dict[str, Callable[[Site], Decoded]] = {
    **dict.fromkeys(["LSTM", "GravesLSTM", "GravesBidirectionalLSTM", "SimpleRnn"], _recurrent),
    "SelfAttentionLayer": _self_attention,
}
