"""Real DL4J restores, runs and trains what is written. The expected numbers are the engine's, which runs the source."""

import contextlib
import dataclasses
import re

import msgspec
import numpy as np
import pytest

import crossckpt
from tests.formats.dl4j.writing.sources import BATCH, CASES, data_for
from tests.support import onnx_outputs, relative_error
from tools import dl4j_oracle

pytestmark = pytest.mark.java

STEPS = 8


def after_steps(checkpoint, data, steps):
    trainer = crossckpt.Trainer(checkpoint)
    return trainer.train(data, steps=steps, batch_size=BATCH, shuffle=False), trainer.checkpoint


def reordered(array, name, findings):
    said = " ".join(each.detail for each in findings if each.kind == "interface" and name in each.subject)
    order = re.search(r"in the order \((.*?)\)", said)
    return array.transpose([int(axis) for axis in order[1].split(",")]) if order else array


def for_dl4j(data, source, written, findings):
    """The data under the zip's names, and labels without the axes of size 1 that DL4J leaves out."""
    data = {name: reordered(array, name, findings) for name, array in data.items()}
    shapes, names = written.shapes(), [each.name for each in (*source.inputs, *source.outputs)]
    rows = [data[each.name].shape[1:] for each in source.inputs]
    for ours, theirs in zip(source.outputs, written.outputs, strict=True):
        shape = data[ours.name].shape[1:]
        rows.append(shape if len(shape) == len(shapes[theirs.node]) else [size for size in shape if size > 1])
    keys = ["x", "y"] if len(names) == 2 else names
    return {key: np.float32(data[name]).reshape(-1, *row) for key, name, row in zip(keys, names, rows, strict=True)}


def prepare(case, folder):
    start = case.checkpoint()
    data = data_for(start)
    # A whole pass, so that the slots and counters are not zero and both sides go on from row 0.
    _, source = after_steps(start, {name: array[-3 * BATCH :] for name, array in data.items()}, 3)
    source = case.edit(source) if case.edit else source
    findings = crossckpt.save(source, folder / "m.zip").findings
    np.savez(folder / "data.npz", **for_dl4j(data, source.network, crossckpt.load(folder / "m.zip").network, findings))
    return source, data, findings


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """One JVM serves every selected case. A failure is kept for its own test."""
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    folders, prepared, failure = {name: tmp_path_factory.mktemp(name) for name in names}, {}, ""
    for name, folder in folders.items():
        with contextlib.suppress(Exception):
            prepared[name] = prepare(CASES[name], folder)
    jobs = [
        dl4j_oracle.Recording(folders[name] / "m.zip", folders[name] / "data.npz", folders[name], BATCH, STEPS)
        for name in prepared
    ]
    try:
        dl4j_oracle.record_all(jobs)
    except dl4j_oracle.OracleError as error:
        failure = str(error)
    return folders, prepared, failure


@pytest.mark.parametrize("name", CASES)
def test_dl4j_gives_the_sources_outputs_and_next_losses(name, runs, tmp_path):
    (folders, prepared, failure), case = runs, CASES[name]
    source, data, findings = prepared.get(name) or prepare(case, tmp_path)
    assert (folders[name] / "expected.npz").exists(), failure.partition(str(folders[name] / "m.zip"))[2][:1500]
    found = np.load(folders[name] / "expected.npz")

    crossckpt.save(source, tmp_path / "m.onnx")
    outputs = onnx_outputs(tmp_path / "m.onnx", {each.name: data[each.name][:BATCH] for each in source.network.inputs})
    for loss in source.objective.losses:
        expected, said = outputs[loss.output], " ".join(each.detail for each in findings if loss.output in each.subject)
        if "the softmax" in said or "logarithms" in said:
            expected = np.exp(expected) / np.exp(expected).sum(loss.class_axis, keepdims=True)
        elif "the sigmoid" in said:
            expected = 1 / (1 + np.exp(-expected))
        expected = reordered(expected, loss.output, findings)
        output = found["output" if len(outputs) == 1 else f"output/{loss.output}"]
        assert relative_error(output.reshape(expected.shape) if "size 1" in said else output, expected) < 1e-5

    inexact = [each.detail for each in findings if each.kind != "interface"]
    word = case.drifts or case.remarks
    assert any(word in detail for detail in inexact) if word else not inexact
    assert (found["iteration"], found["epoch"]) == (3 + STEPS, 2)
    if case.remarks == "doubles":
        source = dataclasses.replace(source, optimizer=msgspec.structs.replace(source.optimizer, gradient_scale=2.0))
    # Where DL4J's score is another quantity, the engine's reading of the zip gives that quantity.
    losses, end = after_steps(source, data, STEPS)
    if any("DL4J's score" in each.detail for each in findings):
        losses, twin = after_steps(
            crossckpt.load(folders[name] / "m.zip"), dict(np.load(folders[name] / "data.npz")), STEPS
        )
        for tensor in (each for each in end.tensors if "weight" in each):
            assert relative_error(twin.tensors[tensor].numpy(), end.tensors[tensor].numpy()) < 1e-4
    assert relative_error(found["losses"], losses) < (1e-2 if case.drifts else 1e-4)
