"""The arithmetic of gap analysis: verdicts, intervals, the human level, and telling two sets apart."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from benchmarks import verdicts
from lightning_hacks import analyze_gaps
from lightning_hacks.analysis.gaps.rules import mismatch
from lightning_hacks.analysis.gaps.rules.gaps import TAIL, judge
from lightning_hacks.analysis.gaps.rules.human import annotator_error
from lightning_hacks.core.intervals import Level, Scale, difference, spend

rates, sizes = st.floats(0, 1), st.integers(1, 10**6)


@pytest.mark.parametrize("unit", [1, 0.01])
@pytest.mark.parametrize(
    ("levels", "verdict"),
    [
        ({"train": 5, "dev": 6}, ["avoidable-bias"]),
        ({"train": 2, "dev": 6}, ["variance"]),
        ({"train": 5, "dev": 10}, ["variance", "avoidable-bias"]),
        ({"train": 10, "train_dev": 10.1, "dev": 10.1, "test": 10.2}, ["avoidable-bias"]),
        ({"train": 2, "train_dev": 2.1, "dev": 10}, ["data-mismatch"]),
        ({"train": 1.5, "dev": 2, "test": 9}, ["dev-overfit"]),
        ({"train": 3, "dev": 7}, ["variance", "avoidable-bias"]),  # exactly half
        ({"train": 1, "dev": 1}, []),
    ],
)
def test_worked_examples(levels, verdict, unit):
    assert analyze_gaps(human=unit, **{name: unit * level for name, level in levels.items()}).verdict == verdict


def test_gaps_are_differences_of_neighbouring_levels():
    result = analyze_gaps(human=[0.03, 0.01], train=0.02, train_dev=0.05, dev=0.12, test=0.11)
    expected = {"avoidable-bias": 0.01, "variance": 0.03, "data-mismatch": 0.07, "dev-overfit": -0.01}
    assert result.gaps == pytest.approx(expected)
    assert "more like dev" in str(result)


def test_what_is_unknown_is_said():
    better = analyze_gaps(human=0.05, train=0.01, dev=0.08)
    assert better.gaps == pytest.approx({"variance": 0.07})
    assert "bias is unknown" in str(better) and "cannot be told apart" in str(better)
    assert analyze_gaps(train=0.01, train_dev=0.02, dev=0.08).gaps.keys() == {"variance", "data-mismatch"}


def test_a_gap_within_noise_names_the_examples_that_settle_it():
    def variance(dev):
        return analyze_gaps(train=0.05, dev=0.08, sizes={"train": 50_000, "dev": dev})

    few = variance(100)
    (name, more), *others = few.details["variance"]["needed"].items()
    assert (few.verdict, name, others) == ([], "dev", [])
    assert "more dev examples would settle" in few.advice
    assert (variance(100 + more).verdict, variance(100 + int(0.8 * more)).verdict) == (["variance"], [])


def test_a_negligible_gap_is_not_worth_more_examples():
    result = analyze_gaps(train=0.05, dev=0.0501, sizes=1000)
    assert result.details["variance"]["note"] == "No sign of a gap." and "examples" not in result.advice


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"train": -0.1}, "not an error rate"),
        ({"train": float("nan")}, "not an error rate"),
        ({"train": 5, "sizes": 100}, "train=0.05"),
        ({"sizes": {"val": 10}}, "Unknown level"),
        ({"sizes": {"dev": 0}}, "1 or more"),
        ({"human": []}, "human level"),
    ],
)
def test_wrong_levels_are_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        analyze_gaps(**{"train": 0.1, "dev": 0.2} | arguments)


@given(rates, rates, rates, sizes)
def test_accuracy_and_error_give_one_verdict(human, train, dev, size):
    levels = {"human": (human, None), "train": (train, size), "dev": (dev, size)}
    errors = judge({name: Level(round(rate, 3), n) for name, (rate, n) in levels.items()}, Scale())
    flipped = {name: Level(1 - round(rate, 3), n) for name, (rate, n) in levels.items()}
    accuracies = judge(flipped, Scale(higher_is_better=True))
    assert set(errors.verdict) == set(accuracies.verdict)
    for code, gap in errors.details.items():
        assert gap["low"] <= gap["value"] <= gap["high"]
        assert accuracies.details[code]["low"] == pytest.approx(gap["low"], abs=1e-6)


@given(rates, st.integers(1, 5000))
def test_a_rate_has_the_exact_binomial_interval(rate, size):
    wrong = round(rate * size)
    expected = stats.binomtest(wrong, size).proportion_ci(method="exact")
    assert Level(wrong / size, size).interval() == pytest.approx(tuple(expected), abs=1e-7)


def test_a_mean_has_students_interval_widened_upwards():
    losses = np.random.default_rng(0).lognormal(size=50)
    low, high = Level.ratio(losses, np.ones(50), 50, share=False).interval()
    expected = stats.ttest_1samp(losses, 0).confidence_interval()
    assert low == pytest.approx(expected.low) and expected.high < high < 2 * expected.high


def test_labels_that_fail_together_count_as_one():
    whole_sequences = Level.ratio(np.repeat([0, 50], [90, 10]), np.full(100, 50), 100, share=True)
    assert whole_sequences.interval() == pytest.approx(Level(0.1, 100).interval(), abs=0.003)


def test_a_real_gap_is_found():
    rng = np.random.default_rng(0)
    pairs = [
        (Level(rng.binomial(5000, 0.05) / 5000, 5000), Level(rng.binomial(1000, 0.1) / 1000, 1000)) for _ in range(99)
    ]
    assert np.mean([difference(*pair, TAIL)[0] > 0 for pair in pairs]) > 0.95


def test_a_gap_that_is_not_there_is_rarely_called_however_often_it_is_looked_at():
    draw, human = verdicts.null_levels(np.random.default_rng(0))["error rate 10%, 1,000 examples"]
    assert np.mean([verdicts.calls_a_gap(draw, human, looks=10) for _ in range(500)]) <= 0.05
    assert sum(spend(0.05, look) for look in range(1, 10_000)) == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize(("annotators", "classes"), [(2, 2), (3, 10), (5, 4)])
def test_agreement_gives_the_error_of_one_annotator(annotators, classes):
    rng, shape = np.random.default_rng(0), (5000, annotators)
    slips = (rng.random(shape) < 0.1) * rng.integers(1, classes, shape)
    labels = ((rng.integers(classes, size=(5000, 1)) + slips) % classes).astype(float)
    labels[rng.random(shape) < 0.2] = np.nan
    assert annotator_error(labels) == pytest.approx(0.1, abs=0.01)


def test_agreement_needs_rows_of_labels_that_agree():
    assert annotator_error([["cat", "cat", None], ["dog", "dog", "dog"]]) == 0
    for labels, words in (([[0], [1]], "two labels"), ([[0, 1], [1, 0]], "guessing"), ([0, 1], "a row for each")):
        with pytest.raises(ValueError, match=words):
            annotator_error(labels)


@pytest.mark.parametrize(("change", "fires"), [(lambda x: x + 0.3, True), (lambda x: 1.5 * x, True), (np.copy, False)])
def test_two_sets_are_told_apart_only_if_they_differ(change, fires):
    first, second = np.random.default_rng(0).standard_normal((2, 300, 40))
    first[:, 0] = second[:, 0] = 0  # a dead unit
    verdict = mismatch.dev_test_mismatch(mismatch.separate(first, change(second)))[-1]
    assert getattr(verdict, "status", "fired") == ("fired" if fires else "passed")


def test_more_features_than_examples_do_not_separate_equal_sets():
    rng = np.random.default_rng(0)
    aucs = [mismatch.separate(*rng.standard_normal((2, 40, 50))).auc for _ in range(100)]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.04)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20), st.lists(st.integers(0, 5), min_size=1, max_size=20))
def test_the_auc_is_scikit_learns(first, second):
    expected = roc_auc_score([0] * len(first) + [1] * len(second), first + second)
    assert mismatch._auc(np.array(first), np.array(second)) == pytest.approx(expected)
