"""The schedules that no DJL fixture exercises, against values worked out by hand."""

import pytest

from crossckpt.core import schedules


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.Inverse(0.9, 0.5, 2), {0: 0.9, 4: 0.1}),
        (schedules.Sigmoid(0.4, -2, 3), {3: 0.2, 4: 0.04768117, 10**6: 0}),
        (schedules.PowerThenZero(0.1, 4, 2), {0: 0.1, 2: 0.225, 4: 0}),
        (schedules.Cosine(0.5, 0.1, 3, restarts=True), {0: 0.5, 2: 0.2, 3: 0.5, 4: 0.4}),
    ],
)
def test_a_schedule_gives_its_formula_s_rates(schedule, rates):
    assert {count: schedule.rate(count, 0) for count in rates} == pytest.approx(rates)
