"""Runs that go from real DJL through crossckpt and back."""

import numpy as np
import pytest

import crossckpt
from tests.formats.djl.saved_runs import DJL, REPEATABLE, findings_of
from tests.support import relative_error
from tools.djl_oracle import CURRENT, XOR_DATA, XOR_NETWORK, XOR_REPORT, Job, run, xor_job
from tools.make_djl_fixtures import BATCH_SIZE, STEPS_BEFORE, make_data, new_job

pytestmark = pytest.mark.java

XOR_ANSWERS = [1, 1, 0, 0]
STOPPED = """
import ai.djl.nn.*;
import ai.djl.nn.core.Linear;

public class Stopped {
    public static Block build() {
        return new SequentialBlock()
                .add(Linear.builder().setUnits(4).build())
                .addSingleton(x -> x.stopGradient().tanh())
                .add(Activation.reluBlock())
                .add(Linear.builder().setUnits(3).build());
    }
}
"""


def answers(output):
    return np.round(output).ravel().tolist()


@pytest.mark.parametrize("version", [XOR_REPORT, CURRENT])
def test_the_xor_user_can_train_save_and_load_for_ever(version, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("xor.npz", **XOR_DATA)
    _, failed = run(
        [
            xor_job(seed=1).initialize().train(400).save("xorModel", "xorModel", plain=True),
            xor_job().load("xorModel", "xorModel").train(4).save("failed", "xorModel", plain=True).must_fail(),
        ],
        version,
    )
    assert "key value size mismatch" in failed.errors[0]
    assert cli("inspect", "failed").code == 3

    common = ["resume-train", "xorModel", "--data", "xor.npz", "--epochs", 100, "--json"]
    settings = ["--arch", XOR_NETWORK, "--loss", "l2", "--optimizer", "adam", "--batch-size", 1]
    second = cli(*common, *settings, "--out", "xorModel/xorModel-0001.params").json
    third = cli(*common, "--out", "xorModel/xorModel-0002.params").json
    assert ["starts fresh" in finding["detail"] for finding in second["findings"]] == [True]
    assert (third["findings"], third["iteration"], third["epoch"]) == ([], 800, 200)

    def go_on(job, name):
        return job.predict().train(40).predict().save("again", name).save("plain", name, plain=True)

    files = [f"xorModel/xorModel-000{number}.params" for number in (1, 2)]
    without_helper = (
        xor_job().load("xorModel", "xorModel").initialize().train(4).save("xorModel", "xorModel", plain=True)
    )
    *results, _ = run([*(go_on(xor_job().resume(file), file[-11:-7]) for file in files), without_helper], version)
    for result, iteration in zip(results, (440, 840), strict=True):
        assert [answers(output) for output in result.outputs] == [XOR_ANSWERS, XOR_ANSWERS]
        assert result.notices == []
        assert crossckpt.load(result.saved[0]).iteration == iteration
    assert len(crossckpt.load("plain/0002").tensors) == 8
    assert (tmp_path / "xorModel/xorModel-0003.params").exists()


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    """Each fixture after 10 steps here and 10 in DJL: with the user's own block, and with the generated class."""
    folder, jobs, first_losses = tmp_path_factory.mktemp("halves"), [], {}
    for case in REPEATABLE:
        trainer, data = crossckpt.Trainer(DJL / case), DJL / case / "data.npz"
        first_losses[case] = trainer.train(data, steps=10, batch_size=BATCH_SIZE, shuffle=False)
        params, *_, java = trainer.save(folder / f"{case}-0001.params").files
        for job in (new_job(case), Job(java, own_config=True, batch_size=BATCH_SIZE)):
            jobs.append(job.resume(params).data(data).train(10, first_row=10 * BATCH_SIZE).weights())
    results = run(jobs)
    return {case: (first_losses[case], results[2 * at : 2 * at + 2]) for at, case in enumerate(REPEATABLE)}


@pytest.mark.parametrize("case", REPEATABLE)
def test_ten_steps_here_and_ten_in_djl_equal_twenty_in_djl(halves, case):
    expected = np.load(DJL / case / "expected.npz")
    finals = [expected[key] for key in expected.files if key.startswith("final/")]
    first_losses, results = halves[case]
    for result in results:
        assert result.notices == []
        assert relative_error([*first_losses, *result.losses], expected["losses"]) < 1e-4
        for (name, found), final in zip(result.weights[0].items(), finals, strict=True):
            assert relative_error(found, final) < 1e-4, name


def test_an_unknown_lambda_is_not_guessed_and_the_probe_catches_a_wrong_arch(tmp_path, cli):
    data = make_data("mlp_adam", STEPS_BEFORE)
    [result] = run([Job("own_function", batch_size=BATCH_SIZE).data(data).initialize().train(3).save(tmp_path, "m")])
    checkpoint = crossckpt.load(result.saved[0])
    assert checkpoint.network is None
    assert [(each.kind, each.subject) for each in checkpoint.findings] == [("dropped", "network")]
    assert len(checkpoint.slots) == 4

    outcome = cli("inspect", result.saved[0], "--arch", "mlp:5,7,3")
    assert outcome.code == 1
    assert "differ from those that DJL recorded" in outcome.stderr


def test_a_function_that_may_stop_the_gradient_is_reported(tmp_path):
    (source := tmp_path / "Stopped.java").write_text(STOPPED)
    job = Job(source, batch_size=BATCH_SIZE).data(make_data("mlp_adam", STEPS_BEFORE))
    [result] = run([job.initialize().train(1).save(tmp_path, "m")])
    assert findings_of(crossckpt.load(result.saved[0])) == [("assumed", "02LambdaBlock")]


def test_the_helper_refuses_a_block_that_is_not_the_network_trained_here(tmp_path):
    (tmp_path / "tanh.yaml").write_text("layers: [flatten, dense: 7, tanh, dense: 6, tanh, dense: 3]")
    out = tmp_path / "m-0000.params"
    crossckpt.convert(DJL / "mlp_adam", out, arch=str(tmp_path / "tanh.yaml"))
    [result] = run([new_job("mlp_adam").resume(out).must_fail()])
    assert "outputs differ" in result.errors[0]
