"""What came from DL4J goes back: as it was if unedited, and else for the current release."""

import json
import zipfile

import numpy as np
import pytest

import crossckpt
from tests.formats.dl4j.cases import FOLDER, READABLE, Recorded, configuration
from tests.support import relative_error
from tools import dl4j_oracle

ARRAYS = ("coefficients.bin", "updaterState.bin", "normalizer.bin")
OLD_RELEASES = sorted((FOLDER.parent / "dl4j_old").glob("*/model.zip"))
# A bundle sorts the keys of the configuration, and DL4J's loader depends on their order for these.
KEPT = ["attention", "frozen_backprop", "frozen_first", "graph_order", "last_step_bidirectional", "mask_zero_last_step"]
WRITTEN_ANEW = [
    "batchnorm_conv_logstd", "bidirectional_mul", "dense_layer_norm", "double", "frozen_graph", "frozen_transfer_graph",
    "graph_two_inputs_two_outputs", "loss_kld", "loss_sparse_mcxent", "loss_xent_weights", "lstm_activations",
    "lstm_peepholes", "mask_zero_last_step", "mask_zero_simple_rnn", "nhwc_separable", "normalizer_multi_minmax",
    "normalizer_standardize_labels", "schedule_formulas", "truncated", "updater_adagrad_unsaved", "updater_bias",
]  # fmt: skip
LIVE = [*((case, "dl4j") for case in KEPT), *((case, "dl4j@M2.1") for case in WRITTEN_ANEW)]


def entries(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name in ARRAYS}


def through_a_bundle(source, folder, **options):
    crossckpt.convert(source, folder / "m.crossckpt", force=True, **options)
    assert crossckpt.save(crossckpt.load(folder / "m.crossckpt"), folder / "m.zip", force=True).findings == ()
    return folder / "m.zip"


def assert_same_zip(found, expected):
    assert entries(found) == entries(expected)
    assert json.dumps(configuration(found), sort_keys=True) == json.dumps(configuration(expected), sort_keys=True)
    assert list(configuration(found).get("vertices", ())) == list(configuration(expected).get("vertices", ()))


@pytest.mark.parametrize("case", READABLE)
def test_through_a_bundle_every_array_and_setting_is_kept(case, tmp_path):
    source = FOLDER / case / "model.zip"
    assert_same_zip(through_a_bundle(source, tmp_path), source)


@pytest.mark.parametrize("source", OLD_RELEASES, ids=lambda path: path.parent.name)
def test_an_old_release_keeps_its_dialect(source, tmp_path):
    release = source.parent.name.partition("_")[0]
    assert_same_zip(through_a_bundle(source, tmp_path, source_format=f"dl4j@{release}"), source)


def test_every_public_zip_that_reads_is_kept(corpus, tmp_path):
    kept = 0
    for source in sorted(corpus.glob("dl4j/*.zip")):
        try:
            crossckpt.load(source)
        except crossckpt.UnsupportedError:
            continue
        assert_same_zip(through_a_bundle(source, tmp_path), source)
        kept += 1
    assert kept >= 25


def test_a_trained_run_keeps_its_dialect_and_takes_the_new_counters(tmp_path):
    run = Recorded("residual_adam")
    trainer = crossckpt.Trainer(run.zip)
    trainer.train(run.data, steps=20, batch_size=run.batch_size, shuffle=False)
    trainer.save(tmp_path / "m.zip")
    counters = {"iterationCount": int(run.expected["iteration"]), "epochCount": int(run.expected["epoch"])}
    assert configuration(tmp_path / "m.zip") == configuration(run.zip) | counters
    found = crossckpt.load(tmp_path / "m.zip").tensors
    assert max(relative_error(found[name].numpy(), each) for name, each in run.tensors("final").items()) < 1e-4


def test_a_changed_rate_is_written(tmp_path):
    crossckpt.convert(FOLDER / "residual_adam/model.zip", tmp_path / "m.zip", lr=0.125)
    assert {group.schedule.value for group in crossckpt.load(tmp_path / "m.zip").optimizer.groups} == {0.125}


@pytest.fixture(scope="module")
def rerun(tmp_path_factory):
    """Real DL4J's recording of each case, from a zip that went through a bundle."""
    jobs = {}
    for case, form in LIVE:
        run, folder = Recorded(case), tmp_path_factory.mktemp(case)
        crossckpt.convert(run.zip, folder / "m.crossckpt")
        crossckpt.convert(folder / "m.crossckpt", folder / "m.zip", target_format=form)
        jobs[case, form] = dl4j_oracle.Recording(folder / "m.zip", run.folder / "data.npz", folder, run.batch_size, 2)
    dl4j_oracle.record_all(jobs.values())
    return {key: np.load(job.out_dir / "expected.npz") for key, job in jobs.items()}


@pytest.mark.java
@pytest.mark.parametrize(("case", "form"), LIVE)
def test_real_dl4j_goes_on_as_from_its_own_zip(case, form, rerun):
    found, expected = rerun[case, form], Recorded(case).expected
    for key in (each for each in expected if each.startswith("output")):
        assert relative_error(found[key], expected[key]) < 1e-5
    assert relative_error(found["losses"], expected["losses"][: len(found["losses"])]) < 1e-4
