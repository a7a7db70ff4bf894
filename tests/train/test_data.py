"""Data in the forms people have, and data that does not fit."""

import numpy as np
import pytest

import crossckpt
from crossckpt.core import layers as core
from crossckpt.core.normalizer import Standardize
from tests.builders import chain, checkpoint_of
from tests.support import FIXTURES

CASE = FIXTURES / "dl4j/lenet_bn_adam"
X, Y = (np.load(CASE / "data.npz")[name][:8] for name in "xy")
CLASSES = Y.argmax(1)


def losses(data):
    return crossckpt.Trainer(CASE / "model.zip").train(data, batch_size=4)


@pytest.mark.parametrize(
    "data",
    [
        {"x": X, "y": CLASSES},
        {"x": X, "y": CLASSES.astype(np.uint8)[:, None]},
        {"x": X, "y": CLASSES.astype(np.float32)},
        {"x": X, "y": Y.astype(bool)},
        {"x": np.asfortranarray(X.astype(">f8")), "y": Y, "notes": np.array(["other arrays are ignored"])},
        {"x": X.reshape(8, 1, 12, 9), "y": Y},
        {"input": X, "output": Y},
    ],
)
def test_other_forms_of_the_same_data_give_the_same_losses(data, tmp_path):
    np.savez_compressed(tmp_path / "d.npz", **data)
    assert losses(tmp_path / "d.npz") == losses({"x": X, "y": Y})


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"x": X}, r"expected the arrays \['x', 'y'\], found \['x'\]"),
        ({"x": X[:, 1:], "y": Y}, r"expects \[108\] for each row, found \[107\]"),
        ({"x": X.reshape(8, 1, 9, 12), "y": Y}, r"found \[1, 9, 12\]"),
        ({"x": X, "y": Y[:7]}, "same number of rows"),
        ({"x": X, "y": Y[:, 1:]}, "or class indices"),
        ({"x": X, "y": np.full(8, Y.shape[1])}, f"found {Y.shape[1]} in row 0"),
        ({"x": X, "y": np.full(8, -1)}, "found -1"),
        ({"x": X, "y": np.full(8, 0.5)}, r"found 0\.5"),
        ({"x": X, "y": np.array(["cat"] * 8)}, "real numbers"),
        ({"x": X[:0], "y": Y[:0]}, "real numbers"),
    ],
)
def test_data_that_does_not_fit_is_refused(data, words):
    with pytest.raises(crossckpt.MismatchError, match=words):
        losses(data)


@pytest.mark.parametrize("index", [-1, 7])
def test_an_index_outside_an_embedding_is_refused(index):
    trainer = crossckpt.Trainer(checkpoint_of(chain((1,), core.Embedding(7, 2), dtype="int64")))
    with pytest.raises(crossckpt.MismatchError, match="0 to 6"):
        trainer.train({"x": [[0], [index]], "y": np.zeros((2, 1, 2))})


def test_a_last_batch_of_one_row_is_refused_in_advance_where_pytorch_would_fail():
    trainer = crossckpt.Trainer(checkpoint_of(chain((3,), core.BatchNorm(3))))
    with pytest.raises(crossckpt.MismatchError, match="--batch-size"):
        trainer.train({"x": np.ones((5, 3)), "y": np.ones((5, 3))}, batch_size=2)
    assert trainer.iteration == 0


def test_a_data_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.array([{}], object), y=Y)
    with pytest.raises(crossckpt.UnreadableError, match="array 'x'"):
        losses(tmp_path / "d.npz")


def test_a_damaged_data_file_gets_an_error_or_the_same_result(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=X, y=Y)
    whole, expected, random = (tmp_path / "d.npz").read_bytes(), losses({"x": X, "y": Y}), np.random.default_rng(0)
    damaged = [whole[:length] for length in (0, 3, 100, len(whole) - 5)]
    damaged += [whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in random.integers(len(whole), size=40)]
    refused = 0
    for content in damaged:
        (tmp_path / "d.npz").write_bytes(content)
        try:
            assert losses(tmp_path / "d.npz") == expected
        except (crossckpt.UnreadableError, crossckpt.MismatchError):
            refused += 1
    assert refused > 30


def test_a_normalizer_by_channel_takes_images_where_the_network_takes_them_flat():
    network = chain((6,), core.Reshape((2, 3)), core.Dense(3, 1))
    images, y = np.random.default_rng(0).normal(size=(4, 2, 3)), np.ones((4, 2, 1))
    scaled = checkpoint_of(network, normalizer={"input": Standardize((1.0, -8.0), (2.0, 4.0))})
    found = crossckpt.Trainer(scaled).train({"x": images * [[2], [4]] + [[1], [-8]], "y": y})
    assert found == pytest.approx(crossckpt.Trainer(checkpoint_of(network)).train({"x": images, "y": y}))


def test_whole_numbers_are_not_taken_for_classes_in_a_regression():
    trainer = crossckpt.Trainer(checkpoint_of(chain((2,), core.Dense(2, 3))))
    with pytest.raises(crossckpt.MismatchError, match=r"expected rows of \[3\]"):
        trainer.train({"x": np.ones((4, 2)), "y": [0, 1, 2, 1]})
