"""The script's `make_optimizer`, and the step hook that applies what the stock class cannot."""

from crossckpt.formats.pytorch.script.schedules import scheduled_rate_definition
from crossckpt.formats.pytorch.script.text import block, bracketed, call, wrapped
from crossckpt.formats.pytorch.script.updates import update_definition
from crossckpt.formats.pytorch.stock import LEAST_BUFFER_RATE, StockGroup, StockOptimizer

_NO_OPTIMIZER = """def make_optimizer(model):
    raise NotImplementedError("The source has no optimizer. Write one here, or convert with --optimizer.")"""

_GROUP = """def group(names, **settings):
    return {"params": [model.get_parameter(name) for name in names], "param_names": names, **settings}
"""

_NEXT_EPOCH = '''def next_epoch(optimizer):
    """Call this after each pass over the data: the learning rate follows the epoch."""
    optimizer.param_groups[0]["epoch"] += 1'''

_OPENING = '''"""What the stock optimizer lacks. The settings are in its groups, and so in its state dict."""
if any(args[1:]) or kwargs.get("closure"):
    raise RuntimeError("This optimizer needs the gradients first: call backward(), then step() with no closure.")
run = optimizer.param_groups[0]'''

_ROWS = """if "rows" not in LAST_BATCH:
    raise RuntimeError('The source\\'s step depends on the batch size: call loss(), or set LAST_BATCH["rows"].')
rows = LAST_BATCH["rows"]"""

_ON_SUMS = """for gradient in gradients.values():  # The source steps on the sum over the rows, and divides afterwards.
    gradient *= rows"""

_GRADIENTS = """named = [pair for g in optimizer.param_groups for pair in zip(g["param_names"], g["params"])]
gradients = {name: w.grad for name, w in named if w.grad is not None}"""

_SCALE = """for gradient in gradients.values():
    gradient *= run["grad_scale"]"""

_CLIPS = {
    "ClipValue": """for gradient in clipped if (clip["low"], clip["high"]) != (None, None) else []:
    gradient.clamp_(clip["low"], clip["high"])""",
    "ClipNorm": """norm = sum(gradient.square().sum() for gradient in clipped) ** 0.5 + clip["epsilon"]
for gradient in clipped if norm > clip["limit"] else []:
    gradient *= clip["limit"] / norm""",
    "Renormalize": """norm = sum(gradient.square().sum() for gradient in clipped) ** 0.5
for gradient in clipped if norm > 0 else []:
    gradient /= norm""",
}

# What each entry of a group does, in the order of core/optimizer.py.
_GROUP_STEPS = {
    "schedule": 'group["lr"] = scheduled_rate(group["schedule"], run[group["schedule"]["unit"]])',
    "l2": """for w in weights:
    w.grad.add_(w, alpha=group["l2"])""",
    "l1": """for w in weights:
    w.grad.add_(w.sign(), alpha=group["l1"])""",
    "decay": """for w in weights:
    w.sub_(w, alpha=group["decay"] * group["lr"])""",
    "fixed_decay": """for w in weights:
    w.sub_(w, alpha=group["fixed_decay"])""",
    "decays": """decays = group["decays"]
factor = (group["lr"] if decays["follows_rate"] else 1) / (rows if decays["per_row"] else 1)
for w in weights:
    w.sub_(decays["weight"] * w + decays["sign"] * w.sign(), alpha=factor)""",
    "rule": """# The stock class passes over a parameter that has no gradient.
for w in weights:
    gradient, w.grad = w.grad, None
    w.sub_(update(group["rule"], optimizer.state[w], gradient, group["lr"]){per_row})""",
    "buffer_lr": f"""# The source's momentum includes the rate, so earlier gradients keep their own rate.
if group["lr"] >= {LEAST_BUFFER_RATE}:
    for w in group["params"]:
        if "momentum_buffer" in optimizer.state.get(w, {{}}):
            optimizer.state[w]["momentum_buffer"] *= group["buffer_lr"] / group["lr"]
    group["buffer_lr"] = group["lr"]
else:  # At a rate of 0 the momentum still moves the weights, but gains nothing.
    for w in weights:
        w.grad *= group["lr"] / group["buffer_lr"]
    group["lr"] = group["buffer_lr"]""",
    "on_sums": 'group["lr"] /= rows',
    "raw_eps": """# The source adds epsilon before correcting the second moment's bias, and torch after.
step = max((int(optimizer.state[w].get("step", 0)) for w in weights), default=0) + 1
group["eps"] = group["raw_eps"] / (1 - group["betas"][1] ** step) ** 0.5""",
    "sgd": """# These follow SGD. Adam passes over a parameter that has no gradient.
for w in weights:
    change, w.grad = w.grad, None
    if group["momentum"]:
        state = optimizer.state[w]
        if state:
            state["momentum_buffer"].mul_(group["momentum"]).add_(change, alpha=1 - group["dampening"])
        else:
            state.update(step=torch.tensor(0.0), momentum_buffer=change.clone())
        buffer = state["momentum_buffer"]
        change = change + group["momentum"] * buffer if group["nesterov"] else buffer
    w.sub_(change, alpha=group["lr"])""",
}


def optimizer_definitions(stock: StockOptimizer | None) -> list[str]:
    if stock is None:
        return [_NO_OPTIMIZER]
    groups = bracketed("groups = [", [_group(group) for group in stock.groups], "]", 4)
    # Adagrad fills its state as it is made, from this argument and not from the groups.
    initial = stock.groups[0].settings.get("initial_accumulator_value", 0)
    optimizer = call(f"torch.optim.{stock.class_name}", "groups", initial_accumulator_value=(initial, 0))
    own_rules = [group.source.rule for group in stock.groups if "rule" in group.settings]
    if not stock.hook_keys:
        return [block("def make_optimizer(model)", [_GROUP, groups, f"return {optimizer}"])]
    ending = [f"optimizer = {optimizer}", "optimizer.register_step_pre_hook(before_step)", "return optimizer"]
    return [
        *([scheduled_rate_definition(stock.schedules)] if stock.schedules else []),
        *([update_definition(own_rules)] if own_rules else []),
        _hook(stock),
        block("def make_optimizer(model)", [_GROUP, groups, *ending]),
        *([_NEXT_EPOCH] if "epoch" in stock.hook_keys else []),
    ]


def _group(group: StockGroup) -> str:
    settings = [f"{key}={wrapped(value, 14 + len(key))}" for key, value in group.settings.items()]
    return bracketed("group(", [wrapped(list(group.parameters), 14), *settings], ")", 9)


def _hook(stock: StockOptimizer) -> str:
    keys, lines = stock.hook_keys, [_OPENING, *[_ROWS] * stock.needs_rows]
    if keys & {"on_sums", "grad_scale", "clipping"}:
        lines += [_GRADIENTS, *[_ON_SUMS] * ("on_sums" in keys), *[_SCALE] * ("grad_scale" in keys)]
    if kinds := list(dict.fromkeys(clip["type"] for clip in stock.groups[0].settings.get("clipping", ()))):
        steps = [block(f'if clip["type"] == "{kind}"', [_CLIPS[kind]]) if kinds[1:] else _CLIPS[kind] for kind in kinds]
        members = 'clipped = [gradients[name] for name in clip["parameters"] if name in gradients]'
        lines.append(block('for clip in run["clipping"]', [members, *steps]))
    if steps := [_group_step(key, stock) for key in _GROUP_STEPS if key in keys]:
        weights = ['weights = [w for w in group["params"] if w.grad is not None]']
        needs_weights = any(key in keys for key in _GROUP_STEPS if key not in ("schedule", "on_sums"))
        lines.append(block("for group in optimizer.param_groups", [*weights * needs_weights, *steps]))
    return "@torch.no_grad()\n" + block("def before_step(optimizer, args, kwargs)", [*lines, 'run["iteration"] += 1'])


def _group_step(key: str, stock: StockOptimizer) -> str:
    step = _GROUP_STEPS[key].replace("{per_row}", " / rows" * ("on_sums" in stock.hook_keys))
    if not stock.needs_rows:
        step = step.replace(' / (rows if decays["per_row"] else 1)', "")
    return step if key == "on_sums" else block(f'if "{key}" in group', [step])
