import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hacks import StopRule
from lightning_hacks.control.stopping.stop_rule import DROP_GRACE, MAX_POINTS

CHECKS = np.arange(100)
curves = st.lists(st.floats(-1e3, 1e3, width=32), min_size=1, max_size=60)


def stop_of(values, mode="min", budget=100, train=None, lr=None, **options):
    """The index of the check at which the rule stops, or None."""
    rule = StopRule(mode, budget, **options)
    for index, value in enumerate(values):
        if rule.update(value, *(None if each is None else each[index] for each in (train, lr))):
            return index
    return None


def noise(size, seed=0, count=100):
    return np.random.default_rng(seed).normal(0, size, count)


def settling(count=100):
    return 0.5 + np.exp(-np.arange(count) / 3)


def test_an_overfitting_run_is_stopped_soon_after_its_best():
    values = settling() + 0.01 * CHECKS + noise(0.003)
    assert values.argmin() < stop_of(values, train=np.exp(-CHECKS / 10)) < 30


def test_a_generous_budget_does_not_excuse_overfitting():
    checks = np.arange(1000)
    values = settling(1000) + 0.1 * np.log1p(checks / 5) + noise(0.005, count=1000)
    assert stop_of(values, budget=1000, train=1 / (1 + checks)) < 60


def test_a_run_that_keeps_gaining_keeps_going():
    for seed in range(20):
        assert (stop_of(2 - 0.015 * CHECKS + noise(0.03, seed)) or 100) > 90


def test_a_slow_start_is_waited_out_and_a_dead_run_is_not():
    assert stop_of(np.minimum(2.3, 2.3 - 0.02 * (CHECKS - 15))) is None
    assert stop_of(np.full(100, 2.3)) < 25
    assert stop_of(np.zeros(100)) < 25


def test_a_falling_training_loss_makes_a_stall_more_telling():
    values = settling() + noise(0.01)
    assert stop_of(values, train=np.exp(-CHECKS / 5)) < stop_of(values, train=np.ones(100))


def test_a_new_learning_rate_gets_time_to_work():
    values = settling()
    stop = stop_of(values)
    assert stop_of(values, lr=np.where(stop > CHECKS, 0.1, 0.01)) == stop + DROP_GRACE
    assert stop_of(values, lr=0.97**CHECKS) == stop


def test_gains_below_min_delta_do_not_count():
    assert stop_of(2 - 0.001 * CHECKS, min_delta=0.5) < 60
    assert (stop_of(2 - 0.001 * CHECKS) or 100) > 90


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_plateau_ends_with_no_budget_or_a_huge_one(seed):
    values = settling(1000) + noise(0.02, seed, 1000)
    assert 10 < stop_of(values, budget=None) < 200
    assert 10 < stop_of(values, budget=100_000) < 500


def test_stray_non_finite_values_are_passed_over_and_lasting_ones_stop():
    values = 2 - 0.015 * CHECKS
    values[[0, 10, 11, 50, 51, 52]] = [math.nan, math.inf, -math.inf, math.nan, math.nan, math.nan]
    assert stop_of(values) == 52


def test_a_long_run_keeps_a_short_history_and_stops_at_the_same_share():
    count = 4000
    rule, values = StopRule("min", count), 0.5 + np.exp(-np.arange(count) / (0.15 * count))
    stop = next(index for index, value in enumerate(values) if rule.update(value))
    assert stop / count == pytest.approx(stop_of(values[:: count // 100]) / 100, abs=0.1)
    assert stop > 2 * MAX_POINTS > len(rule.state_dict()["_losses"]) + MAX_POINTS - 2


@given(curves, st.integers(-10, 10))
def test_units_and_direction_do_not_matter(values, power):
    values = [round(value, 3) for value in values]
    assert stop_of([-value * 2.0**power for value in values], "max", 60) == stop_of(values, "min", 60)


@given(curves)
def test_more_risk_never_stops_later(values):
    stops = [stop_of(values, budget=60, risk=risk) or 60 for risk in (0.01, 0.03, 0.1, 0.2)]
    assert stops == sorted(stops, reverse=True)


@given(st.lists(st.tuples(st.floats(), st.floats(), st.floats()), max_size=30), st.none() | st.integers(1, 40))
def test_any_floats_give_a_decision_and_a_restored_rule_gives_the_same(checks, budget):
    rule = StopRule("min", budget)
    for check in checks:
        twin = StopRule("min", budget)
        twin.load_state_dict(json.loads(json.dumps(rule.state_dict())))
        assert rule.update(*check) is twin.update(*check)


@pytest.mark.parametrize("arguments", [{"mode": "up"}, {"budget": 0}, {"budget": 2.5}, {"risk": 0}, {"risk": math.nan}])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        StopRule(**arguments)


def test_the_rule_needs_no_torch():
    code = "import sys; from lightning_hacks import StopRule; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
