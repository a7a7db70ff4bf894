"""crossckpt doctor."""

from crossckpt.engine import cuda


def install(folder, name, file):
    record = folder / f"{name.replace('-', '_')}-9.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 9.0\n")
    (record / "RECORD").write_text(f"{file},,\n")
    (folder / file).parent.mkdir()
    (folder / file).touch()


def test_a_sound_installation_passes_with_or_without_a_gpu(cli):
    outcome = cli("doctor", "--json")
    assert (outcome.code, outcome.json["ok"], outcome.json["conflict"]) == (0, True, None)
    assert list(outcome.json["wheels"].values()) == [outcome.json["versions"]["onnxruntime"]]
    assert "CPUExecutionProvider" in outcome.json["providers"]
    assert outcome.json["obstacles"] == {"cpu": [], "cuda": cuda.missing()}


def test_a_second_wheel_of_the_same_package_is_a_conflict(cli, tmp_path, monkeypatch):
    install(tmp_path, "onnxruntime-gpu", "onnxruntime/version.txt")
    install(tmp_path, "onnxruntime-extensions", "onnxruntime_extensions/version.txt")
    monkeypatch.syspath_prepend(tmp_path)
    outcome = cli("doctor")
    assert outcome.code == 5
    assert "pip uninstall onnxruntime-gpu onnxruntime-training" in outcome.stdout
    assert "extensions" not in outcome.stdout


def test_a_build_that_cannot_train_fails(cli, monkeypatch):
    monkeypatch.delattr("onnxruntime.capi._pybind_state.GradientGraphBuilder")
    outcome = cli("doctor", "--json")
    assert (outcome.code, outcome.json["ok"]) == (5, False)
    assert "needs onnxruntime-training" in outcome.json["obstacles"]["cpu"][0]
