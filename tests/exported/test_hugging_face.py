"""`--arch hf:FOLDER`, against the models and losses of transformers itself."""

import json
import sys

import numpy as np
import pytest
import torch

from crossckpt import arch
from tests.exported import runs
from tests.support import relative_error

transformers = pytest.importorskip("transformers")

ROWS, LENGTH = 2, 10
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
TINY = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12, "vocab_size": 19}


def tokens(vocabulary, labelled):
    rng, shape = np.random.default_rng(0), (7 * ROWS, LENGTH)
    ids, mask = rng.integers(vocabulary, size=shape), np.arange(LENGTH) < rng.integers(4, LENGTH + 1, (7 * ROWS, 1))
    labels = np.where(mask & (rng.random(shape) < labelled), ids, -100)
    return {"input_ids": ids * mask, "attention_mask": mask.astype("int64"), "labels": labels}


def resumed_error(model, data, rate, cli, folder):
    """Two steps in PyTorch, then five on each side. The errors of the losses, the weights and the moments."""
    groups = [[each for each in model.parameters() if (each.ndim > 1) == decays] for decays in (True, False)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], rate)

    def loss(model, batch):
        return model(**batch).loss

    runs.train(model.train(), optimizer, loss, data, range(2), ROWS)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    source, rows = runs.save(model, optimizer, folder / "a.pt"), runs.save_rows(data, 2 * ROWS, None, folder / "d.npz")
    options = ["--data", rows, "--steps", 5, "--batch-size", ROWS, "--no-shuffle", "--metrics", folder / "m.jsonl"]
    outcome = cli("resume-train", source, "--arch", f"hf:{folder}", "--out", folder / "b.pt", *options)
    assert outcome.code == 0, outcome.stderr
    expected = runs.train(model, optimizer, loss, data, range(2, 7), ROWS)
    found = [json.loads(line)["loss"] for line in (folder / "m.jsonl").read_text().splitlines()]
    saved = torch.load(folder / "b.pt", weights_only=True, mmap=True)
    # A bias on attention's keys has no true gradient, so Adam makes steps of its rounding noise.
    weights = runs.worst_weight(saved["model"], model, ("k_lin.bias", "c_attn.bias"))
    moments = [
        relative_error(saved["optimizer"]["state"][at]["exp_avg"], optimizer.state[each]["exp_avg"])
        for at, each in enumerate(groups[0])
    ]
    print(f"losses {relative_error(found, expected):.1e}, weights {weights}, moments {max(moments):.1e}")
    for name in ("a.pt", "b.pt"):
        (folder / name).unlink()
    return max(relative_error(found, expected), weights[0], *moments)


def test_a_small_gpt2_resumes(cli, tmp_path):
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 101, "n_positions": 16}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **NO_DROPOUT, bos_token_id=0, eos_token_id=0))
    assert resumed_error(model, tokens(101, 1), 1e-3, cli, tmp_path) < 1e-3


@pytest.mark.hub
def test_distilbert_from_the_hub_resumes(cli, tmp_path):
    name = "distilbert/distilbert-base-uncased"
    try:
        model = transformers.AutoModelForMaskedLM.from_pretrained(name, dropout=0.0, attention_dropout=0.0)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    assert resumed_error(model, tokens(model.config.vocab_size, 0.5), 5e-5, cli, tmp_path) < 1e-3


def folder_with(tmp_path, model_class, **settings):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [model_class], **settings}))
    return f"hf:{tmp_path}"


@pytest.mark.parametrize(
    ("model_class", "settings", "inputs", "losses"),
    [
        ("BertForSequenceClassification", {}, 3, ["cross_entropy"]),
        ("BertForSequenceClassification", {"num_labels": 1}, 3, ["squared_error"]),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}, 3, ["binary_cross_entropy"]),
        ("BertForQuestionAnswering", {}, 3, ["cross_entropy"] * 2),
        ("BertModel", {}, 3, []),
        ("LlamaForCausalLM", {"num_key_value_heads": 1}, 2, ["cross_entropy"]),
        ("ViTForImageClassification", {"image_size": 8, "patch_size": 4}, 1, ["cross_entropy"]),
        ("T5ForConditionalGeneration", {"d_kv": 4, "d_ff": 12, "num_layers": 1}, 3, ["cross_entropy"]),
    ],
)
def test_each_task_has_its_own_loss(model_class, settings, inputs, losses, tmp_path):
    architecture = arch.resolve(folder_with(tmp_path, model_class, **TINY, **settings), None)
    found = architecture.objective.losses if architecture.objective else ()
    assert [each.kind for each in found] == losses
    assert all(each.predicts_next == model_class.endswith("CausalLM") for each in found)
    assert len(architecture.network.inputs) == inputs
    assert inputs == 1 or all(each.shape == (None,) for each in architecture.network.inputs)


def test_a_bundle_validates_against_the_real_model_at_a_stated_length(cli, tmp_path):
    transformers.BertForSequenceClassification(transformers.BertConfig(**TINY)).save_pretrained(tmp_path)
    ends = [tmp_path / "model.safetensors", tmp_path / "a.crossckpt", "--arch", f"hf:{tmp_path}", "--input-shape", 12]
    assert cli("convert", *ends).code == 0
    assert cli("validate", *ends, "--json").json["ok"]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_validate_trains_the_real_model_beside_the_bundle_with_no_false_alarm(family, cli, tmp_path):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 19, "n_positions": 16}
    if family == "bert":
        model = transformers.BertForMaskedLM(transformers.BertConfig(**TINY))
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data, optimizer = tokens(19, 1), torch.optim.AdamW(model.parameters(), 1e-3)
    runs.train(model, optimizer, lambda model, batch: model(**batch).loss, data, range(1), ROWS)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    ends = [runs.save(model, optimizer, tmp_path / "a.pt"), tmp_path / "a.crossckpt", "--arch", f"hf:{tmp_path}"]
    assert cli("convert", *ends).code == 0
    rows = runs.save_rows(data, 0, None, tmp_path / "d.npz")
    result = cli("validate", *ends, "--data", rows, "--steps", 4, "--json").json
    assert result["mismatches"] == []
    assert any("A took 4 steps" in line and "in PyTorch" in line for line in result["checked"])


def test_code_that_comes_with_a_model_is_never_run(cli, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    torch.save({"w": torch.ones(1)}, tmp_path / "w.pt")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Own"}, "_attn_implementation_internal": "own"}
    outcome = cli("inspect", tmp_path / "w.pt", "--arch", folder_with(tmp_path, "Own", **code))
    assert outcome.code == 4
    assert "never run" in outcome.stderr
    assert arch.resolve(folder_with(tmp_path, "BertModel", **TINY, **code), None).network.exported
    assert not (tmp_path / "ran").exists()


def test_what_is_missing_is_named(cli, tmp_path, monkeypatch):
    torch.save({"w": torch.ones(1)}, tmp_path / "w.pt")
    assert cli("inspect", tmp_path / "w.pt", "--arch", f"hf:{tmp_path}").code == 3
    monkeypatch.setitem(sys.modules, "transformers", None)
    outcome = cli("inspect", tmp_path / "w.pt", "--arch", folder_with(tmp_path, "BertModel"))
    assert outcome.code == 5
    assert "crossckpt[transformers]" in outcome.stderr
