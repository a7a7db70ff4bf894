"""Strides so large that a bounds check in 64 bits wraps around."""

import io
import struct

import pytest

from crossckpt.formats.dl4j.java_data import DataError, DataInput


def nd4j_array(stride):
    def word(text):
        return struct.pack(">H", len(text)) + text

    shape = (
        word(b"MIXED_DATA_TYPES") + struct.pack(">q", 6) + word(b"LONG") + struct.pack(">6q", 1, 5, stride, 0, 1, 99)
    )
    content = shape + word(b"MIXED_DATA_TYPES") + struct.pack(">q", 5) + word(b"FLOAT") + struct.pack(">5f", *range(5))
    return DataInput(io.BytesIO(content), len(content)).array()


@pytest.mark.parametrize("stride", [2, 2**59, 2**60, 2**60 + 1, 2**63 - 1])
def test_a_dl4j_array_cannot_reach_outside_its_elements(stride):
    assert nd4j_array(1).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(DataError, match="strides within"):
        nd4j_array(stride)
