"""ONNX's messages, without the rest of the `onnx` package.

That package imports ml_dtypes, which takes most of a second: longer than converting most checkpoints. The classes are
the package's own, and each function gives the bytes that its namesake in `onnx.helper` does.
"""

import importlib
import importlib.util
import numbers
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from crossckpt.core.tensor import Array, DType

Dimensions = Sequence[int | str | None]


def _messages() -> ModuleType:
    from google.protobuf.internal import api_implementation  # type: ignore[import-untyped, unused-ignore]

    # Only upb is known to give the same classes when `onnx` later runs the generated file again.
    if "onnx" not in sys.modules and api_implementation.Type() == "upb":
        package = importlib.util.find_spec("onnx")
        file = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
        spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", file) if file and file.is_file() else None
        if spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    import onnx as messages
else:
    messages = _messages()

__all__ = ["Dimensions", "element_type", "from_array", "make_node", "make_tensor_value_info", "messages"]

_TYPE_NAMES = {"float64": "DOUBLE", "float32": "FLOAT"}


def element_type(dtype: DType | str) -> int:
    return int(messages.TensorProto.DataType.Value(_TYPE_NAMES.get(dtype, dtype.upper())))


def from_array(array: Array) -> messages.TensorProto:
    content = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return messages.TensorProto(dims=array.shape, data_type=element_type(array.dtype.name), raw_data=content)


def make_tensor_value_info(name: str, kind: int, shape: Dimensions) -> messages.ValueInfoProto:
    info = messages.ValueInfoProto(name=name)
    info.type.tensor_type.elem_type = kind
    info.type.tensor_type.shape.SetInParent()
    for size in shape:
        dimension = info.type.tensor_type.shape.dim.add()
        if isinstance(size, str):
            dimension.dim_param = size
        elif size is not None:
            dimension.dim_value = size
    return info


def make_node(
    op_type: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    name: str,
    domain: str | None = None,
    **attributes: Any,
) -> messages.NodeProto:
    given = [_attribute(key, value) for key, value in sorted(attributes.items()) if value is not None]
    return messages.NodeProto(op_type=op_type, input=inputs, output=outputs, name=name, domain=domain, attribute=given)


def _attribute(name: str, value: Any) -> messages.AttributeProto:
    attribute = messages.AttributeProto
    match value:
        case numbers.Integral():
            return attribute(name=name, type=attribute.INT, i=int(value))
        case numbers.Real():
            return attribute(name=name, type=attribute.FLOAT, f=float(value))
        case str():
            return attribute(name=name, type=attribute.STRING, s=value.encode())
        case messages.TensorProto():
            return attribute(name=name, type=attribute.TENSOR, t=value)
        case messages.GraphProto():
            return attribute(name=name, type=attribute.GRAPH, g=value)
        case [_, *_] if all(isinstance(each, numbers.Integral) for each in value):
            return attribute(name=name, type=attribute.INTS, ints=map(int, value))
    from onnx import helper  # No layer of the vocabulary has a kind that is left.

    return helper.make_attribute(name, value)
