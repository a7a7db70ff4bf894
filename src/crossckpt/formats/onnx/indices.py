"""Keras wraps negative indices by hand before a lookup, which hides that an input holds indices."""

import contextlib

import numpy as np
import onnx
from onnx import helper

from crossckpt.graph.exported.values import evaluate

_ON_INDICES = {"Add", "Cast", "Constant", "Less", "Mul", "Not", "Where"}


def look_up_directly(model: onnx.ModelProto, rows: dict[str, int]) -> None:
    """Skips the arithmetic between an input and a table, where it leaves each of the table's `rows` as it is."""
    graph = model.graph
    for node in graph.node:
        if node.op_type != "Gather" or node.input[0] not in rows or any(each.i for each in node.attribute):
            continue
        needed, steps = {node.input[1]}, []
        for earlier in reversed(graph.node):
            if earlier.op_type in _ON_INDICES and earlier.output[0] in needed:
                needed = needed - {earlier.output[0]} | set(earlier.input)
                steps.append(earlier)
        starts = [each for each in graph.input if {each.name} == needed]
        casts = [each for each in steps if each.op_type == "Cast" and {each.input[0]} == needed]
        if not starts or len(steps) < 2:
            continue
        (start,), every = starts, np.arange(rows[node.input[0]])
        with contextlib.suppress(Exception):  # What cannot be computed stays as it is.
            given = every.astype(helper.tensor_dtype_to_np_dtype(start.type.tensor_type.elem_type))
            found = evaluate(steps[::-1], {start.name: given}, [node.input[1]], model.opset_import[0].version)[0]
            if np.array_equal(found, every) and (casts or given.dtype.kind == "i"):
                node.input[1] = start.name if given.dtype.kind == "i" else casts[-1].output[0]
