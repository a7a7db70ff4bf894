import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crossckpt.core.layout import Layout
from crossckpt.core.tensor import Tensor


@st.composite
def layouts(draw):
    layout = Layout.stored(*draw(st.lists(st.integers(1, 4), min_size=1, max_size=4)))
    for move in draw(st.lists(st.sampled_from(["transpose", "reshape", "gates"]), max_size=4)):
        if move == "transpose":
            layout = layout.transpose(*draw(st.permutations(range(len(layout.shape)))))
        elif move == "reshape":
            layout = layout.reshape(*draw(st.permutations(layout.shape)))
        else:
            layout = layout.reorder_gates(*draw(st.permutations(range(layout.shape[0]))))
    return layout


@given(layouts())
def test_encoding_undoes_decoding(layout):
    flat = np.arange(layout.size, dtype=">f4")
    decoded = layout.decode(Tensor.of(flat))
    assert sorted(decoded.numpy().ravel()) == flat.tolist()
    np.testing.assert_array_equal(layout.encode(Tensor.of(decoded.numpy())).numpy().ravel(), flat)


def test_moves_apply_in_order():
    layout = Layout.stored(2, 3).transpose(1, 0).reorder_gates(1, 2, 0)
    assert layout.decode(Tensor.of(np.arange(6))).numpy().tolist() == [[1, 4], [2, 5], [0, 3]]


def test_nothing_is_loaded_until_the_values_are_asked_for():
    loads = []
    decoded = Layout.stored(2, 3).transpose(1, 0).decode(Tensor((6,), "float64", lambda: loads.append(1) or np.ones(6)))
    assert (decoded.shape, decoded.nbytes, loads) == ((3, 2), 48, [])
    assert decoded.numpy().shape == (3, 2)
    assert loads == [1]
