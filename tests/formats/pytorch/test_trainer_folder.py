"""Hugging Face's Trainer stops a run, crossckpt takes 10 steps, and the Trainer carries on from the folder it wrote."""

import json
import shutil

import pytest
import torch

import crossckpt
from tests.formats.pytorch.test_optimizer_state import assert_right_moments
from tests.formats.pytorch.torch_runs import findings_of
from tests.support import folder_bytes, largest_error, relative_error

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.randint(1, 13, (20, 6), generator=torch.Generator().manual_seed(0))


def gpt2():
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 13, "n_positions": 6}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout))


def bert():
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8, "intermediate_size": 8}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=13, max_position_embeddings=6, num_labels=3, **sizes, **no_dropout)
    return transformers.BertForSequenceClassification(config)


def llama():
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8, "intermediate_size": 12}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=13, max_position_embeddings=6, **sizes))


# The Trainer scales the loss of each of these models in another way.
RUNS = {
    "llama": (
        llama,
        TOKENS.masked_fill(TOKENS > 9, -100),
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "warmup_steps": 8},
    ),
    "gpt2": (gpt2, TOKENS, {"per_device_train_batch_size": 4, "warmup_steps": 8, "weight_decay": 0.1}),
    "bert": (
        bert,
        TOKENS[:, 0] % 3,
        {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "warmup_steps": 0.3,
            "lr_scheduler_type": "cosine",
        },
    ),
}


def fit(name, folder, start=None):
    make, labels, settings = RUNS[name]
    torch.manual_seed(0)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=25,
        save_steps=5,
        logging_steps=1,
        learning_rate=5e-3,
        # A key's bias has no true gradient, and Adam would turn its rounding noise into steps.
        adam_epsilon=1e-5,
        max_grad_norm=0.3,
        train_sampling_strategy="sequential",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        **settings,
    )
    rows = [{"input_ids": row, "labels": label} for row, label in zip(TOKENS, labels, strict=True)]
    trainer = transformers.Trainer(make(), arguments, train_dataset=rows)
    trainer.train(start and str(start))
    return trainer


def logged(trainer, key):
    return [each[key] for each in trainer.state.log_history if key in each]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The uninterrupted runs, each with the folder that it saved at step 5."""
    folders = {name: tmp_path_factory.mktemp(name) for name in RUNS}
    return {name: (fit(name, folder), folder / "checkpoint-5") for name, folder in folders.items()}


def weights_of(trainer):
    return {name: each for name, each in trainer.model.state_dict().items() if not name.endswith("key.bias")}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_comes_back_within_1e_4_of_the_uninterrupted_one(runs, tmp_path, name):
    (whole, stopped), taken = runs[name], []
    assert max(logged(whole, "grad_norm")[5:15]) > 0.3
    data = {"input_ids": TOKENS.numpy(), "labels": RUNS[name][1].numpy()}
    result = crossckpt.resume_train(
        stopped, data, tmp_path / "a.crossckpt", arch=f"hf:{stopped}", steps=10, shuffle=False, on_step=taken.append
    )
    assert findings_of(result) == [("dropped", "rng_state.pth")]
    crossckpt.convert(
        tmp_path / "a.crossckpt", tmp_path / "checkpoint-15", target_format="pytorch@trainer", strict=True
    )
    state = json.loads((tmp_path / "checkpoint-15" / "trainer_state.json").read_text())
    assert (state["global_step"], state["epoch"]) == (15, 3)
    last = fit(name, tmp_path / "last", tmp_path / "checkpoint-15")
    losses = [step.loss for step in taken] + logged(last, "loss")[5:]
    rates = [step.lr for step in taken] + logged(last, "learning_rate")[5:]
    errors = relative_error(losses, logged(whole, "loss")[5:]), largest_error(weights_of(last), weights_of(whole))
    assert max(errors) < 1e-4
    assert relative_error(rates, logged(whole, "learning_rate")[5:]) < 1e-9
    written, kept = crossckpt.load(tmp_path / "checkpoint-15"), crossckpt.load(tmp_path / "a.crossckpt")
    assert (written.optimizer, written.run, written.network) == (kept.optimizer, kept.run, kept.network)
    # The groups that were written name their parameters, and the Trainer keeps the names.
    assert_right_moments(crossckpt.load(tmp_path / "last" / "checkpoint-25"), last.model, last.optimizer)


def test_without_the_models_order_the_moments_are_not_guessed_and_shards_change_nothing(runs, tmp_path):
    whole, stopped = runs["bert"]
    folder = shutil.copytree(stopped.with_name("checkpoint-25"), tmp_path / "sharded")
    (folder / "model.safetensors").unlink()
    whole.model.save_pretrained(folder, max_shard_size="1KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    checkpoint = crossckpt.load(folder)
    assert (checkpoint.optimizer, checkpoint.iteration, checkpoint.epoch) == (None, 25, 5)
    assert any("--arch" in each.detail for each in checkpoint.findings if each.is_dropped_optimizer)
    names = {each: name for name, each in whole.model.named_parameters()}
    order = [names[each] for group in whole.optimizer.param_groups for each in group["params"]]
    assert_right_moments(crossckpt.load(folder, param_order=order), whole.model, whole.optimizer)


def test_only_a_folder_that_crossckpt_wrote_is_replaced(runs, tmp_path, cli):
    stopped = runs["gpt2"][1]
    theirs = shutil.copytree(stopped, tmp_path / "theirs")
    for destination, code in [(theirs, 2), (tmp_path / "ours", 0), (tmp_path / "ours", 0)]:
        assert cli("convert", stopped, destination, "--force").code == code
    assert folder_bytes(theirs) == folder_bytes(stopped)
    torch.save({"w": torch.ones(2)}, tmp_path / "m.pt")
    assert cli("convert", tmp_path / "m.pt", tmp_path / "other", "--to", "pytorch@trainer").code == 4
