import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_hacks.checks.ranks.rank_check import RankCheck, _digest
from lightning_hacks.checks.ranks.rules import judge_drift, judge_duplicates
from tests.control.stopping_helpers import Scripted, data
from tests.helpers import fit, record_of

SKETCH = np.array([1.0, 0.3, -1.2, 0.8])


@given(st.integers(3, 8), st.integers(0, 7), st.floats(1e-10, 1e10))
def test_the_replica_that_differs_is_named_at_any_scale_and_rounding_is_not(ranks, odd, scale):
    def sketches(gap):
        return [{"w": scale * (SKETCH + gap * (rank == odd % ranks)), "b": np.zeros(4)} for rank in range(ranks)]

    assert judge_drift(sketches(1e-2)).rank == odd % ranks
    assert judge_drift(sketches(1e-6)).status == "passed"


def test_nan_weights_are_no_drift():
    assert judge_drift([{"w": SKETCH * math.nan}] * 2).status == "skipped"


def test_two_ranks_of_three_with_the_same_batches():
    assert judge_duplicates({0: "abcd", 1: "efgh", 2: "abcd"}).evidence["ranks"] == [0, 2]


def test_look_alikes_of_duplicate_batches():
    assert judge_duplicates({0: "abcd", 1: "abxd"}).status == "passed"  # a chance match
    assert judge_duplicates({0: "aaaa", 1: "aaaa"}).status == "skipped"  # a dummy loader
    assert judge_duplicates({0: "abcd"}).status == "skipped"  # tensor parallelism


def test_any_member_of_a_batch_tells_it_apart():
    def batch(**changes):
        members = {"x": torch.zeros(5000), "s": torch.eye(2).to_sparse(), "a": np.arange(3), "t": ["cat"]}
        return members | {"empty": torch.empty(0), "none": None} | changes

    rare = torch.zeros(5000).index_fill(0, torch.tensor(1), 1)
    others = [batch(x=rare), batch(s=2 * torch.eye(2).to_sparse()), batch(a=np.ones(3)), batch(t=["dog"])]
    assert _digest(batch()) == _digest(batch())
    assert len({_digest(each) for each in [batch(), *others]}) == 5


def test_one_process_skips_both_checks_with_the_reason():
    checks = record_of(fit(Scripted(), data(), RankCheck())).checks
    assert [(check.status, check.reason) for check in checks] == [("skipped", "there is one process")] * 2
