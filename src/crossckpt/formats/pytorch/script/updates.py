"""The script's `update` function, for rules that no class of torch.optim has, or that share an optimizer with others.

The formulas are those of core/rules.py: statements over the rule `r` as a dict, `state`, `g`, `rate` and `t`.
"""

from collections.abc import Iterable

from crossckpt.core.errors import UnsupportedError
from crossckpt.core.optimizer import AdaBelief, AdaDelta, AdaGrad, AdaMax, Nadam, RmsProp, Rule
from crossckpt.formats.pytorch.script.text import block

_OPENING = '''"""Advances a weight's state by the rule `r`, and returns what to subtract from the weight."""

def slot(key, start=0.0):
    if key not in state:
        state[key] = torch.full_like(g, start)
    return state[key]

state["step"] = state.get("step", torch.tensor(0.0)) + 1
t = int(state["step"])'''

_M = 'm = slot("exp_avg").lerp_(g, 1 - r["beta1"])'
_V = 'v = slot("exp_avg_sq").lerp_(g * g, 1 - r["beta2"])'
_ROOT = 'root = (v + r["epsilon"]).sqrt() if r["epsilon_inside_root"] else v.sqrt() + r["epsilon"]'

_FORMULAS: dict[type, list[str]] = {
    AdaMax: [
        _M,
        'inside, outside = (r["epsilon"], 0) if r["epsilon_added_to"] == "gradient" else (0, r["epsilon"])',
        'n = state["exp_inf"] = torch.maximum(r["beta2"] * slot("exp_inf"), g.abs() + inside) + outside',
        'return rate / (1 - r["beta1"] ** t) * m / n',
    ],
    Nadam: [
        _M,
        _V,
        'if r["form"] == "plain":',
        '    return rate * g.lerp(m, r["beta1"]) / (1 - r["beta1"] ** t) / (v.sqrt() + r["epsilon"])',
        'mu, next_mu = (r["beta1"] * (1 - 0.5 * 0.96 ** (step * r["momentum_decay"])) for step in (t, t + 1))',
        'product = state["mu_product"] = state.get("mu_product", g.new_ones(())) * mu',
        "ahead = (1 - mu) / (1 - product) * g + next_mu / (1 - product * next_mu) * m",
        'return rate * ahead / ((v / (1 - r["beta2"] ** t)).sqrt() + r["epsilon"])',
    ],
    AdaBelief: [
        _M,
        'v = slot("exp_avg_sq").lerp_((g - m).square(), 1 - r["beta2"]).add_(r["epsilon"])',
        'return rate * (1 - r["beta2"] ** t) ** 0.5 / (1 - r["beta1"] ** t) * m / (v.sqrt() + r["epsilon"])',
    ],
    AdaGrad: [
        'v = slot("sum", r["initial"]).add_(g * g)',
        _ROOT,
        'return rate / (1 + (t - 1) * r["rate_decay"]) * g / root',
    ],
    RmsProp: [
        'v = slot("square_avg", r["initial"]).lerp_(g * g, 1 - r["rho"])',
        'if r["centered"]:',
        '    v = v - slot("grad_avg").lerp_(g, 1 - r["rho"]).square()',
        _ROOT,
        'if not r["momentum"]:',
        "    return rate * g / root",
        'buffer = slot("momentum_buffer").mul_(r["momentum"])',
        'return -buffer.sub_(rate * g / root) if r["buffer"] == "velocity" else rate * buffer.add_(g / root)',
    ],
    AdaDelta: [
        'v = slot("square_avg").lerp_(g * g, 1 - r["rho"])',
        'delta = g * (slot("acc_delta") + r["epsilon"]).sqrt() / (v + r["epsilon"]).sqrt()',
        'slot("acc_delta").lerp_(delta * delta, 1 - r["rho"])',
        "return rate * delta",
    ],
}


def update_definition(rules: Iterable[Rule]) -> str:
    *others, last = kinds = list(dict.fromkeys(map(type, rules)))
    if unknown := [kind.__name__ for kind in kinds if kind not in _FORMULAS]:
        raise UnsupportedError(f"The PyTorch script has no {', '.join(unknown)}. Choose another rule with --optimizer.")
    branches = [block(f'if r["type"] == "{kind.__name__}"', _FORMULAS[kind]) for kind in others]
    return block("def update(r, state, g, rate)", [_OPENING, *branches, *_FORMULAS[last]])
