"""`--arch file.py:callable`: runs the user's file and traces its module into layers. Importing this imports torch."""

import functools
from collections.abc import Iterator

import torch

from crossckpt.arch.torch_module.checks import check_against_module
from crossckpt.arch.torch_module.inputs import settle_inputs, value_so_far
from crossckpt.arch.torch_module.tracing import trace
from crossckpt.arch.torch_module.user_code import built_module
from crossckpt.core.exchange import Architecture
from crossckpt.core.findings import Finding
from crossckpt.core.layers import BatchNorm
from crossckpt.core.network import Network


def load_architecture(spec: str, input_shape: tuple[int, ...] | None) -> Architecture:
    """`input_shape` is one row of the first input. The caller's random state is left alone."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), built_module(spec) as module:
        traced = trace(module, spec, functools.partial(value_so_far, input_shape))
        translation = settle_inputs(traced, input_shape)
        check_against_module(traced, translation.network)
    inventory, findings = traced.inventory, (*traced.findings, *translation.findings, *_idle_norms(translation.network))
    return Architecture(translation.network, inventory.specs, inventory.aliases, inventory.frozen, findings)


def _idle_norms(network: Network) -> Iterator[Finding]:
    running = {node.name for node in network.leading_to(output.name for output in network.outputs)}
    for node in network.nodes:
        if isinstance(node.layer, BatchNorm) and not node.layer.frozen_statistics and node.name not in running:
            detail = "no output depends on it, so training skips it, where PyTorch would update its running statistics"
            yield Finding("approximated", node.name, detail)
