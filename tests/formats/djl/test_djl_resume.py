"""A run that the helper saves and resumes in a new JVM is the unbroken run, bit for bit."""

from pathlib import Path

import numpy as np
import pytest

from tools.djl_oracle import CURRENT, OLDEST, TORCH_VERSIONS, Job, Result, described, run, xor_job
from tools.make_djl_fixtures import BATCH_SIZE, CASES, FIXTURES, STEPS_BEFORE, make_data, new_job, warmed_up

pytestmark = pytest.mark.java

REPEATABLE = [name for name, case in CASES.items() if case.repeatable]


def assert_same_run(found: Result, expected: Result) -> None:
    np.testing.assert_array_equal(found.losses[-10:], expected.losses[-10:])
    assert list(found.weights[-1]) == list(expected.weights[-1])
    for name, values in expected.weights[-1].items():
        np.testing.assert_array_equal(found.weights[-1][name], values, err_msg=name)


@pytest.mark.parametrize("version", TORCH_VERSIONS)
def test_ten_steps_and_ten_resumed_steps_equal_twenty(version: str, tmp_path: Path) -> None:
    def go_on(job: Job, name: str) -> Job:
        return job.data(make_data(name, 20)).train(10).weights()

    repeatable = [name for name in REPEATABLE if (name, version) != ("adamw", OLDEST)]  # AdamW came with 0.21.
    # The run with dropout shows that saving leaves the random generator alone.
    names = [*repeatable, "dropout"]
    first = run(
        [go_on(warmed_up(name), name) for name in names]
        + [go_on(warmed_up(name).save(tmp_path, name), name) for name in names],
        version,
    )
    unbroken, saved_midway = first[: len(names)], first[len(names) :]
    for found, expected in zip(saved_midway, unbroken, strict=True):
        assert_same_run(found, expected)

    *resumed, fresh = run(
        [go_on(new_job(name).resume(tmp_path, name), name).save(tmp_path, name) for name in repeatable]
        + [go_on(new_job("mlp_adam").resume(tmp_path / "mlp_adam-0000.params", fresh_optimizer=True), "mlp_adam")],
        version,
    )
    for name, found, expected in zip(repeatable, resumed, unbroken, strict=False):
        assert_same_run(found, expected)
        assert found.notices == []
        assert found.saved == [tmp_path / f"{name}-0001.params"]
    # The comparison can fail: without the state it does.
    assert np.abs(fresh.losses - unbroken[names.index("mlp_adam")].losses[STEPS_BEFORE:]).max() > 1e-3


def test_every_fixture_resumes_to_its_recorded_steps() -> None:
    jobs = [
        Job.resuming(case.network, FIXTURES / name / "model-0000.params", batch_size=BATCH_SIZE)
        .print_block()
        .data(FIXTURES / name / "data.npz")
        .predict(BATCH_SIZE)
        .train(20)
        .weights()
        for name, case in CASES.items()
    ]
    for name, result in zip(CASES, run(jobs, CURRENT), strict=True):
        found = {"batch_size": BATCH_SIZE, "output": result.outputs[0], "losses": result.losses}
        found |= {f"final/{key}": values for key, values in result.weights[0].items()}
        with np.load(FIXTURES / name / "expected.npz") as expected:
            for key, values in expected.items():
                assert np.abs(found[key] - values).max() <= 1e-4 * np.abs(values).max(), (name, key)
        assert result.notices == [], name


def test_a_resumed_run_may_start_with_a_zero_gradient(tmp_path: Path) -> None:
    def job() -> Job:
        return Job("linear", loss=described("HingeLoss", margin=0))

    # Labels of zero give the hinge no gradient at all, which DJL refuses on a trainer's first step only.
    flat = {"x": [[1.0, 2.0]], "y": [[0.0, 0.0, 0.0]]}
    steep = {"x": [[1.0, 2.0], [-1.0, -2.0]], "y": [[1.0, 1.0, 1.0]] * 2}
    unbroken, resumed = run(
        [
            job().data(steep).initialize().train(2).save(tmp_path, "m").data(flat).train(10).weights(),
            job().resume(tmp_path, "m").data(flat).train(10).weights(),
        ]
    )
    assert_same_run(resumed, unbroken)


@pytest.mark.parametrize("version", TORCH_VERSIONS)
def test_the_xor_report_and_its_cure(version: str, tmp_path: Path) -> None:
    run([xor_job().initialize().train(400).save(tmp_path, "xorModel", plain=True)], version)
    failed, healed, second, third, on_stub = run(
        [
            xor_job().load(tmp_path, "xorModel").train(400).save(tmp_path, "xorModel2", plain=True).must_fail(),
            xor_job().load(tmp_path, "xorModel").train(4).save(tmp_path, "healed"),
            xor_job().resume(tmp_path, "xorModel").train(400).save(tmp_path, "xorModel"),
            xor_job().resume(tmp_path, "xorModel").train(400).predict().save(tmp_path, "plain", plain=True),
            xor_job().resume(tmp_path, "xorModel2").must_fail().resume(tmp_path, "healed"),
        ],
        version,
    )
    assert "key value size mismatch" in failed.errors[0]
    assert (tmp_path / "xorModel2-0000.params").read_bytes() == (FIXTURES / "cases/xorModel2-0000.params").read_bytes()
    assert healed.saved == [tmp_path / "healed-0000.params"]
    assert second.notices == ["xorModel-0000.params has no sidecar, so the optimizer starts fresh."]
    assert third.notices == []
    assert third.outputs[0].round().ravel().tolist() == [1, 1, 0, 0]
    assert "trainer.initialize was not called" in on_stub.errors[0]
