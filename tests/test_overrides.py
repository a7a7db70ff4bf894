"""--loss, --optimizer, --lr and --input-shape."""

import pytest

import crossckpt
from crossckpt.core.checkpoint import Origin
from crossckpt.core.layers import Activation, Dense
from crossckpt.core.optimizer import Adam, Regularization
from crossckpt.overrides import with_loss
from tests.builders import chain, checkpoint_of
from tests.support import FIXTURES


def load(case, **options):
    return crossckpt.load(FIXTURES / "dl4j" / case / "model.zip", **options)


def subjects(checkpoint):
    return [(finding.kind, finding.subject) for finding in checkpoint.findings]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("mlp_adam", {"optimizer": "Adam", "loss": "cross_entropy"}),
        ("mlp_nesterovs", {"optimizer": "nesterovs"}),
        ("loss_l2", {"loss": "l2"}),
        ("loss_xent", {"loss": "bce"}),
    ],
)
def test_a_flag_that_agrees_with_the_source_changes_nothing(case, options):
    plain, flagged = load(case), load(case, **options)
    assert (flagged.optimizer, flagged.objective, flagged.findings) == (plain.optimizer, plain.objective, ())
    assert set(flagged.slots) == set(plain.slots)


def test_another_optimizer_starts_fresh_in_the_sources_own_variant():
    checkpoint = load("mlp_nesterovs", optimizer="adam")
    assert [group.rule for group in checkpoint.optimizer.groups] == [Adam(epsilon_added_to="raw")]
    assert (checkpoint.slots, checkpoint.optimizer.steps) == ({}, {})
    assert subjects(checkpoint) == [("approximated", "optimizer")]


def test_sgd_on_a_dl4j_run_with_momentum_means_plain_sgd():
    assert load("mlp_nesterovs", optimizer="sgd").optimizer.groups[0].rule_name == "sgd"


def test_adam_in_place_of_adamw_keeps_the_moments_and_couples_the_decay():
    before, after = load("weight_decay_adam"), load("weight_decay_adam", optimizer="adam")
    assert set(after.slots) == set(before.slots)
    decay = before.optimizer.groups[0].regularization.decay
    assert after.optimizer.groups[0].regularization == Regularization(l2=decay) != Regularization()


def test_adamw_on_a_run_without_decay_brings_the_default_one():
    checkpoint = load("mlp_adam", optimizer="adamw")
    assert {group.regularization.decay for group in checkpoint.optimizer.groups} == {0.01}
    assert subjects(checkpoint) == [("approximated", "optimizer")]


def test_a_rate_replaces_the_schedule_and_keeps_the_state():
    checkpoint = load("schedule_map_adam", lr=0.125)
    assert {group.schedule.rate(count, count) for group in checkpoint.optimizer.groups for count in (0, 99)} == {0.125}
    assert checkpoint.slots
    assert subjects(checkpoint) == [("approximated", "learning rate")]


def test_another_loss_wins_with_a_finding():
    checkpoint = load("mlp_adam", loss="mse")
    assert [loss.kind for loss in checkpoint.objective.losses] == ["squared_error"]
    assert subjects(checkpoint) == [("approximated", "loss")]


def test_a_sigmoid_before_djls_binary_cross_entropy_is_pointed_out():
    bare = checkpoint_of(chain((3,), Dense(3, 2), Activation("sigmoid")), objective=None, origin=Origin("djl"))
    (finding,) = with_loss(bare, "bce").findings
    assert (finding.kind, "--loss bce-with-logits" in finding.detail) == ("assumed", True)
    assert not with_loss(bare, "bce-with-logits").findings


def test_an_input_shape_fixes_the_sizes_that_the_source_leaves_free():
    assert load("global_pool_avg").network.inputs[0].shape == (2, None, None)
    assert load("global_pool_avg", input_shape=(2, 9, 7)).network.inputs[0].shape == (2, 9, 7)
    with pytest.raises(crossckpt.MismatchError, match="without the batch axis"):
        load("global_pool_avg", input_shape=(4, 2, 9, 7))


@pytest.mark.parametrize("options", [{"loss": "hinge"}, {"optimizer": "lion"}, {"lr": -1}, {"lr": float("nan")}])
def test_a_value_that_means_nothing_is_a_usage_error(options):
    with pytest.raises(crossckpt.UsageError, match=f"--{next(iter(options))}: expected"):
        load("mlp_adam", **options)
