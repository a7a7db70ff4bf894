"""The loss that a transformers model computes from `labels`, as a record. Its value decides which that is."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from crossckpt.arch.exported.modes import WithoutDropout
from crossckpt.arch.exported.signature import ROWS
from crossckpt.arch.exported.subject import Argument, examples
from crossckpt.core.checkpoint import Weighting
from crossckpt.core.findings import Finding
from crossckpt.core.objective import Loss, Objective

_ABSENT = -100


def own_objective(
    model: Any, call: Callable[..., dict[str, Tensor]], arguments: Sequence[Argument]
) -> tuple[Objective | None, Weighting | None, list[Finding]]:
    inputs = examples(arguments, ROWS)
    with torch.no_grad(), WithoutDropout():
        outputs = call(inputs)
        for losses, labels, value in _candidates(outputs, getattr(model.config, "problem_type", None)):
            try:
                own = call(inputs, **labels).get("loss")
            except Exception:  # It takes other labels.
                continue
            if own is not None and torch.allclose(own, value, rtol=1e-5, atol=0):
                return Objective(losses), _weighting(model, partial(call, inputs, **labels), labels, losses[0]), []
    if "last_hidden_state" in outputs:
        return None, None, []
    return (
        None,
        None,
        [Finding("dropped", "loss", f"{type(model).__name__} has none that is known here; --loss sets one")],
    )


def _weighting(model: Any, call: Callable[..., dict[str, Tensor]], labels: dict[str, Tensor], loss: Loss) -> Weighting:
    """The Trainer passes a step's count of labels to a model that takes it, and trusts the model to divide."""
    from transformers.loss.loss_utils import LOSS_MAPPING

    takes_any = any(each.kind == each.VAR_KEYWORD for each in inspect.signature(model.forward).parameters.values())
    if "labels" not in labels or not getattr(model, "accepts_loss_kwargs", takes_any):
        return "mean"
    once, twice = (call(num_items_in_batch=torch.tensor(count))["loss"] for count in (1, 2))
    if torch.allclose(once, twice):
        return "sum"
    # The Trainer knows that the labels are shifted only from the name of the model's class.
    is_known_to_shift = LOSS_MAPPING.get(getattr(model, "loss_type", "")) is LOSS_MAPPING["ForCausalLM"]
    return "pooled_unshifted" if loss.predicts_next and not is_known_to_shift else "pooled"


def _candidates(
    outputs: dict[str, Tensor], problem: str | None
) -> Iterator[tuple[tuple[Loss, ...], dict[str, Tensor], Tensor]]:
    """Each usual loss, with labels to try it on and the value that it gives for them."""
    if "start_logits" in outputs:
        rows, length = outputs["start_logits"].shape
        places = {end: torch.randint(length, (rows,)) for end in ("start", "end")}
        value = torch.stack([F.cross_entropy(outputs[f"{end}_logits"], each) for end, each in places.items()]).mean()
        losses = tuple(Loss(f"{end}_logits", "cross_entropy", "labels", scale=0.5) for end in places)
        yield losses, {f"{end}_positions": each for end, each in places.items()}, value
    if (logits := outputs.get("logits")) is None:
        return
    if problem == "multi_label_classification":
        labels = torch.rand_like(logits)
        value = F.binary_cross_entropy_with_logits(logits, labels)
        yield (Loss("logits", "binary_cross_entropy", "elements"),), {"labels": labels}, value
    elif problem == "regression" or logits.shape[-1] == 1:
        labels = torch.rand_like(logits)
        yield (Loss("logits", "squared_error", "elements"),), {"labels": labels}, F.mse_loss(logits, labels)
    else:
        labels = torch.randint(logits.shape[-1], logits.shape[:-1])
        labels.view(-1)[-1] = _ABSENT
        for shifted in (False, True) if logits.dim() == 3 else (False,):
            scores, targets = (logits[:, :-1], labels[:, 1:]) if shifted else (logits, labels)
            loss = Loss("logits", "cross_entropy", "labels", class_axis=-1, ignore_index=_ABSENT, predicts_next=shifted)
            yield (loss,), {"labels": labels}, F.cross_entropy(scores.flatten(0, -2), targets.flatten())
