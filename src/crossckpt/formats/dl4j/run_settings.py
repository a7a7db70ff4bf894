"""Findings about the settings of a run as a whole, and about what old releases did differently."""

from collections.abc import Iterator

from crossckpt.core.findings import Finding
from crossckpt.core.layers import Flatten, Recurrent, Softmax
from crossckpt.formats.dl4j.conf import Conf
from crossckpt.formats.dl4j.releases import Release, objects
from crossckpt.formats.dl4j.structure import Unit
from crossckpt.formats.dl4j.updaters import STAND_IN_RATE


def setting_findings(
    root: Conf, settings: Conf, units: list[Unit], release: Release, segment_length: int | None
) -> Iterator[Finding]:
    if not root.has("iterationCount"):
        detail = "releases before 0.7.2 save no iteration count, so it restarts at 0, as it does in DL4J"
        yield Finding("assumed", "iteration", detail)
    if (repeats := settings.count("numIterations", 1, least=0)) > 1:
        yield Finding("approximated", "numIterations", f"DL4J takes {repeats} steps on each batch; here one is taken")
    if not root.get("backprop", bool, True):
        yield Finding("approximated", "backprop", "it is off, so DL4J trains the last layer at most; here all train")
    if root.get("backpropType", str, "") == "TruncatedBPTT":
        yield from _of_truncation(root, units, release, segment_length)
    details: dict[tuple[bool, str], list[str]] = {}
    for unit in units:
        for found in _of_layer(unit, release):
            details.setdefault(found, []).append(unit.vertex.name)
    for (is_assumed, detail), names in details.items():
        yield Finding("assumed" if is_assumed else "approximated", ", ".join(names), detail)


def _of_truncation(root: Conf, units: list[Unit], release: Release, length: int | None) -> Iterator[Finding]:
    if length is None:
        yield Finding("approximated", "TruncatedBPTT", "not every output is a sequence, so sequences are trained whole")
        return
    recurrent = [unit for unit in units if any(isinstance(part.layer, Recurrent) for part in unit.parts)]
    if not recurrent:
        return
    if release != Release.V0_9:
        fault = (
            "leaves the carried state out of the gradient of a segment's first step" if release < Release.V0_9
            else "starts each segment from a state of zero" if release == Release.ALPHA
            else "takes each segment's gradient as if its state had been zero"
        )  # fmt: skip
        yield Finding("approximated", "TruncatedBPTT", f"DL4J {fault}; here the state is carried, and counts")
    if release <= Release.ALPHA and (back := root.count("tbpttBackLength", 20)) < length:
        detail = f"DL4J passes gradients back {back} of a segment's {length} steps; here through all of them"
        yield Finding("approximated", "tbpttBackLength", detail)
    if wrapped := [unit.vertex.name for unit in recurrent if unit.wrappers or unit.status.startswith("frozen")]:
        detail = "DL4J does not carry a wrapped layer's state from one segment to the next; here it is carried"
        yield Finding("approximated", ", ".join(wrapped), detail)


def _of_layer(unit: Unit, release: Release) -> Iterator[tuple[bool, str]]:
    """Each detail, and whether it is an assumption."""
    layer, holder = unit.layer, unit.vertex.layer_conf
    if layer is None or holder is None:
        return
    if not unit.vertex.preprocessor and isinstance(unit.parts[0].layer, Flatten):
        yield True, "no preprocessor says how the image becomes a vector, so it is flattened in row-major order"
    if unit.stored and any(str(each.get("@class")).endswith(".RampSchedule") for each in objects(layer.raw)):
        yield True, f"DL4J saves a RampSchedule without its settings, so the rate is {STAND_IN_RATE}; --lr sets it"
    policy = holder.get("learningRatePolicy", str, "None")
    if unit.stored and policy not in ("None", "Schedule"):
        yield False, f"the rate policy {policy} is not followed; the rate stays as it was saved, or as --lr sets it"
    if (
        layer.get("activationFunction", str, "") == "leakyrelu"
        and layer.child("activationFn").number("alpha", 0.01) != 0.01
    ):
        yield (
            False,
            "this release's gradient of leakyrelu has the slope 0.01 whatever alpha is; here it is the true one",
        )
    if release > Release.V0_5:
        return
    if unit.stored and layer.get("updater", str, "") in ("ADAM", "ADADELTA"):
        yield False, "0.5 had its own formulas for Adam and AdaDelta; here those of later releases are used"
    loss, ends_in_softmax = layer.get("lossFunction", str, ""), isinstance(unit.parts[-1].layer, Softmax)
    if loss == "XENT" or (loss and (loss == "MSE") == ends_in_softmax):
        yield False, "with this activation, 0.5 followed something other than the loss's gradient; here the true one"
