"""Pairs from nntrainer's own repository."""

import pytest

import crossckpt
from tests.formats.nntrainer.recorded import kinds

WEIGHT_BYTES = 15592


@pytest.mark.parametrize("ini", ["mnist.ini", "mnist_inf.ini"])
def test_the_trained_mnist_keeps_the_counters_of_release_0_3(ini, corpus, tmp_path):
    folder = corpus / "nntrainer" / "mnist_trained"
    crossckpt.convert(folder / ini, tmp_path / "m.crossckpt")
    checkpoint = crossckpt.load(tmp_path / "m.crossckpt")
    assert (checkpoint.epoch, checkpoint.iteration) == (1500, 46500)
    crossckpt.save(checkpoint, tmp_path / "m.bin")
    assert (tmp_path / "m.bin").read_bytes() == (folder / "model.bin").read_bytes()


def test_weights_that_an_exporter_wrote_twice_are_read_once(corpus, tmp_path):
    folder = corpus / "nntrainer" / "mnist_keras_init"
    result = crossckpt.convert(folder / "model.bin", tmp_path / "m.bin", arch=str(folder / "mnist.ini"))
    assert kinds(result.findings) == {("dropped", "model.bin"), ("assumed", "counters")}
    assert (tmp_path / "m.bin").read_bytes() == (folder / "model.bin").read_bytes()[:WEIGHT_BYTES]


def test_the_layout_of_2020_is_refused_by_name(corpus):
    folder = corpus / "nntrainer" / "mnist_2020_interleaved"
    with pytest.raises(crossckpt.UnsupportedError, match=rf"{WEIGHT_BYTES} of weights.*found 46820 bytes.*2020"):
        crossckpt.load(folder / "model.bin", arch=str(folder / "mnist.ini"))
