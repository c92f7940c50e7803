import pytest

from benchmarks.zoo import watched_fit
from tests.zoo import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_fault_is_named_and_nothing_else_is(case):
    _, codes = watched_fit(case)
    assert codes <= {*case.expect, *case.allow}
    assert bool(codes & set(case.expect)) == bool(case.expect)
