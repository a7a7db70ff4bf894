"""A torch module outside the layer vocabulary, as one checked ONNX graph. Importing this imports torch."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from torch import nn

from crossckpt.arch.exported.arguments import settle_arguments
from crossckpt.arch.exported.conversion import exported_architecture
from crossckpt.arch.exported.subject import ExportError, Subject
from crossckpt.arch.torch_module.tracing import unwrapped
from crossckpt.arch.torch_module.user_code import built_module, describe_failure
from crossckpt.core.errors import CrossckptError, UnsupportedError
from crossckpt.core.exchange import Architecture
from crossckpt.core.findings import Finding

_MODE_DEPENDENT = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


def load_architecture(spec: str, input_shape: tuple[int, ...] | None, refusal: UnsupportedError) -> Architecture:
    """`refusal` is the tracer's, whose lines after the first name what has no layer."""
    reason = str(refusal).partition("\n")[2] or f"  {refusal}"
    with exporting(spec, f"These parts have no layer either:\n{reason}"), built_module(spec) as built:
        module, findings = unwrapped(built), []
        if not module.training and any(isinstance(each, _MODE_DEPENDENT) for each in module.modules()):
            detail = "the module came in eval mode, and is trained in training mode"
            findings.append(Finding("assumed", "mode", f"{detail}. To freeze a child, call eval() on it alone"))
        subject = Subject(module)
        arguments, doubts = settle_arguments(subject, spec, input_shape)
        architecture = exported_architecture(subject, arguments, reason)
    return dataclasses.replace(architecture, findings=(*findings, *doubts, *architecture.findings))


@contextlib.contextmanager
def exporting(spec: str, postscript: str = "") -> Iterator[None]:
    """Seeds torch, so that equal modules give equal graphs, and words the failures. The caller's seed is kept."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            yield
        except CrossckptError:
            raise
        except Exception as error:
            problem = str(error) if isinstance(error, ExportError) else f"it fails with {describe_failure(error, spec)}"
            raise UnsupportedError(
                f"--arch {spec}: the module cannot be exported, since {problem}. Change that, or leave out --arch to "
                f"convert the tensors alone. {postscript}".rstrip()
            ) from error
