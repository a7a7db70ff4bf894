"""Small pieces of Java, and the members that a generated class brings along when its code uses them."""

import functools
import json
import re
from collections.abc import Iterable
from importlib import resources

import msgspec
import numpy as np

from crossckpt.core.layers import Activation
from crossckpt.core.record import Record

_GELU = "{x}.pow(3).mul(%sf).add({x}).mul(0.7978846f).tanh().add(1f).mul({x}).div(2f)"
# With the slope at 0 right, where that of sign(u) * ... would be 0.
_RATIONAL = "{x}.abs().pow(3).mul(0.41968889f).add({x}.abs().div(1.5f)).add(1f).div(1.5f)"
_EXPRESSIONS = {
    "identity": "{x}",
    "relu": "Activation.relu({x})",
    "sigmoid": "Activation.sigmoid({x})",
    "tanh": "{x}.tanh()",
    "softplus": "Activation.softPlus({x})",
    "softsign": "Activation.softSign({x})",
    "selu": "Activation.selu({x})",
    "gelu": "Activation.gelu({x})",
    "mish_log2": "Activation.mish({x})",
    "leaky_relu": "Activation.leakyRelu({x}, {alpha})",
    "elu": "Activation.elu({x}, {alpha})",
    "swish": "Activation.swish({x}, 1f)",
    "scaled_swish": "Activation.swish({x}, {alpha})",
    "gelu_sigmoid": "Activation.swish({x}, 1.702f)",
    "mish": "{x}.mul({x}.minimum(30f).exp().add(1f).log().tanh())",
    "gelu_tanh": _GELU % "0.044715",
    "gelu_tanh_cubed": _GELU % "8.940457e-5",
    "clip": "within({x}, {alpha}, {beta})",
    "hard_sigmoid": "within({x}.mul({alpha}).add({beta}), 0f, 1f)",
    "hard_swish": "within({x}.add(3f), 0f, 6f).div(6f).mul({x})",
    "cube": "{x}.pow(3)",
    "rational_tanh": f"{_RATIONAL}.mul({{x}}).div({_RATIONAL}.mul({{x}}.abs()).add(1f)).mul(1.7159f)",
    "rectified_tanh": "Activation.relu({x}.tanh())",
    "threshold": "chosen({x}.gt({alpha}), {x}, filled({x}, {beta}))",
}
_WITH_UNIT_SLOPE = {
    "leaky_relu": "chosen({x}.gte(0f), {x}, {x}.mul({alpha}))",
    "elu": "chosen({x}.gte(0f), {x}, Activation.elu({x}, {alpha}))",
    "clip": "{x}.clip({alpha}, {beta})",
    "hard_sigmoid": "{x}.mul({alpha}).add({beta}).clip(0f, 1f)",
}


def activated(layer: Activation, variable: str) -> str:
    template = (layer.unit_slope_at_kinks and _WITH_UNIT_SLOPE.get(layer.kind)) or _EXPRESSIONS[layer.kind]
    return template.format(x=variable, alpha=java_float(layer.alpha), beta=java_float(layer.beta))


def java_float(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if np.isfinite(single):
        return f"{single!s}f"
    return "Float.NaN" if np.isnan(single) else f"Float.{'POSITIVE' if single > 0 else 'NEGATIVE'}_INFINITY"


def java_double(value: float) -> str:
    return f"({float(value)!r})" if value < 0 else repr(float(value)) if np.isfinite(value) else java_float(value)


def java_shape(sizes: Iterable[int]) -> str:
    return f"new Shape({listed(sizes)})"


def java_ints(numbers: Iterable[int]) -> str:
    return f"new int[] {{{listed(numbers)}}}"


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def java_record(record: Record) -> str:
    """A string with the record as JSON. It must hold no name from a checkpoint. Java limits each literal's length."""
    text = msgspec.json.encode(record).decode()
    pieces = [json.dumps(text[start : start + 30000]) for start in range(0, len(text), 30000)]
    return pieces[0] if len(pieces) == 1 else f'String.join("", {listed(pieces)})'


def lambda_body(lines: Iterable[str]) -> str:
    """Statements, then the expression to return. Lines are indented where the whole is placed."""
    *statements, result = lines
    if not statements:
        return result
    inner = "".join(f"\n{line};" for line in [*statements, f"return {result}"])
    return "{" + inner.replace("\n", "\n\t") + "\n}"


def words_in(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r'"(?:\\.|[^"\\])*"|/\*.*?\*/|//[^\n]*', "", code, flags=re.DOTALL)))


def members_used_by(code: str) -> list[str]:
    members, used, pending = _members(), set[str](), [code]
    while pending:
        found = (words_in(pending.pop()) & members.keys()) - used
        used |= found
        pending += [members[name] for name in found]
    return [f"\n{text}\n" for name, text in members.items() if name in used]


@functools.cache
def _members() -> dict[str, str]:
    """In the files under java/, each member ends at a brace that is indented once."""
    folder = resources.files("crossckpt.formats.djl") / "java"
    text = "".join((folder / name).read_text(encoding="utf-8") for name in ("blocks.txt", "training.txt"))
    members = re.findall(r"^\t\S.*?^\t\}$", text, re.DOTALL | re.MULTILINE)
    return {re.findall(r"static (?:final class|\w+) (\w+)", each)[0]: each for each in members}
