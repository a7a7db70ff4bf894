"""A run's loss and optimizer for DJL: as its own classes, and as generated ones where those are not exact."""

from dataclasses import dataclass

from crossckpt.core.checkpoint import Checkpoint
from crossckpt.core.findings import Finding
from crossckpt.core.plain_training import left_out_findings, on_mean_gradients
from crossckpt.formats.djl.exact_loss import exact_loss
from crossckpt.formats.djl.exact_optimizer import CLASS, exact_optimizer
from crossckpt.formats.djl.losses import WrittenLoss, write_objective
from crossckpt.formats.djl.native import Native
from crossckpt.formats.djl.optimizer_writer import WrittenOptimizer, write_optimizer
from crossckpt.formats.djl.records import Dialect
from crossckpt.formats.djl.sidecar import Described

_NO_OPTIMIZER = WrittenOptimizer(None, [], 0, {})


@dataclass(frozen=True)
class Exact:
    """The Java that builds the generated loss and optimizer, and the latter's state."""

    loss: str
    optimizer: str
    written: WrittenOptimizer
    counts_epochs: bool


@dataclass(frozen=True)
class Config:
    """The findings are those of DJL's own classes, unless the generated ones take their place."""

    loss: Described | None
    optimizer: WrittenOptimizer
    exact: Exact | None
    findings: list[Finding]


def config_for(checkpoint: Checkpoint, native: Native, dialect: Dialect, *, has_java: bool) -> Config:
    run, findings = on_mean_gradients(checkpoint, "DJL")
    loss, optimizer = WrittenLoss(None, []), _NO_OPTIMIZER
    if run.objective:
        loss = write_objective(run.objective, native.network, native.held, run.run.batch_size, dialect)
        if run.objective.penalties:
            findings.append(Finding("interface", "loss", "DJL reports the loss without the penalties on the weights"))
    if run.optimizer:
        trainable = set(run.trainable)
        trained = [name for name in dict.fromkeys(dialect.tensor_names) if name in trainable]
        optimizer = write_optimizer(run, run.optimizer, trained, loss.gradient_scale, mxnet_only=dialect.mxnet_only)
    stock = [*loss.findings, *optimizer.findings, *left_out_findings(run, "DJL")]
    is_exact = all(each.kind == "interface" for each in stock)
    exact = _exact(run, native, dialect) if has_java and not is_exact else None
    if exact is None:
        return Config(loss.described, optimizer, None, [*findings, *stock])
    epochs = ". Its schedule moves on when the trainer's listeners get onEpoch" * exact.counts_epochs
    if loss.described and optimizer.described:
        detail = f"config() has DJL's own loss and optimizer; exactConfig() has the source's formulas{epochs}"
        return Config(loss.described, optimizer, exact, [*findings, *stock, Finding("interface", "Java class", detail)])
    lacking = " or ".join(["loss"] * (not loss.described) + ["optimizer"] * (not optimizer.described))
    detail = f"DJL's PyTorch engine has no such {lacking}, so resume with the Java class's config(), which has its own"
    detail += epochs
    return Config(None, _NO_OPTIMIZER, exact, [*findings, Finding("interface", "Java class", detail)])


def _exact(run: Checkpoint, native: Native, dialect: Dialect) -> Exact | None:
    loss = run.objective and native.network and exact_loss(run.objective, native.network, native.held)
    if not loss or run.optimizer is None:
        return None
    own = exact_optimizer(run, run.optimizer, dialect.tensor_names)
    return Exact(loss, own.code, WrittenOptimizer(Described(CLASS), [], run.iteration, own.state), own.counts_epochs)
