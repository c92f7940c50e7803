"""NaN and infinity in batches, wherever and whenever they come."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis.strategies import data, integers, lists, sampled_from

from lightning_hacks.checks.inputs.non_finite import NonFiniteScanner
from tests.checks.data_programs import Program, audit, classify, found, mlp, regress, table
from tests.helpers import alarms, loaders, status


@given(lists(integers(1, 5), min_size=1, max_size=150), sampled_from(["NaN", "inf", "-inf"]), data())
def test_the_first_bad_value_is_found_in_any_batch(sizes, value, choices):
    batches = [{"x": torch.ones(size, 2, 3), "y": torch.arange(size)} for size in sizes]
    index = choices.draw(integers(0, len(sizes) - 1))
    row, *position = (choices.draw(integers(0, size - 1)) for size in batches[index]["x"].shape)
    batches[index]["x"][row, *position] = batches[-1]["x"][-1, -1, -1] = float(value)
    scanner = NonFiniteScanner()
    for step, batch in enumerate(batches):
        scanner.add(batch, step, 100 + step)
    assert scanner.read() == [("batch['x']", value, row, tuple(position), index, 100 + index)]
    assert scanner.read() == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_large_finite_values_pass(dtype):
    scanner = NonFiniteScanner()
    scanner.add(torch.full((2, 100), torch.finfo(dtype).max, dtype=dtype), 0, 0)
    assert scanner.read() == []


def test_a_late_nan_is_named_with_its_row_and_column():
    x, y = table(1000)
    x[4 * 171 + 2, 7] = torch.nan
    finding = found(audit(*classify(x, y, batch_size=4, shuffle=False)), "input-non-finite")
    assert (finding.severity, finding.step) == ("error", 171)
    assert "batch[0] holds NaN at row 2, column 7 of training batch 171" in finding.message


def test_a_shuffled_nan_is_traced_to_its_rows_in_the_dataset():
    x, y = table()
    x[[150, 550], 5] = torch.nan
    finding = found(audit(*classify(x, y)), "input-non-finite")
    assert "In dataset.tensors[0], the rows with such a value are 150, 550." in finding.message


def test_ragged_and_nested_batches_are_scanned_too():
    scanner = NonFiniteScanner()
    for step in range(6):
        scanner.add([torch.full((2, 1 + step), torch.nan if step == 3 else 0.0)], step, step)
    assert [(bad.name, bad.step) for bad in scanner.read()] == [("batch[0]", 3)]
    scanner.add({"boxes": [torch.zeros(0, 4), torch.tensor([[0, 1, torch.inf, 3]])], "id": "a"}, 0, 0)
    assert [(bad.name, bad.position) for bad in scanner.read()] == [("batch['boxes'][1]", (2,))]


def test_an_infinite_target_in_validation_is_named():
    x, y = torch.randn(200, 4), torch.randn(200)
    y[-1] = torch.inf
    finding = found(audit(*regress(x, y)), "input-non-finite")
    assert (finding.severity, finding.subject, finding.evidence["row"]) == ("error", "validation batch[1]", 39)


def test_a_log_of_zero_in_the_step_is_named_where_it_enters():
    x, y = table()
    module = Program(mlp(10, 2), lambda net, batch: F.cross_entropy(net(batch[0].relu().log()), batch[1]))
    record = audit(module, loaders(x, y), max_steps=4)
    assert "the input of net.1 holds -inf" in found(record, "input-non-finite").message


def test_missing_values_that_the_step_fills_in_are_only_noted():
    x, y = table()
    x[torch.rand_like(x) < 0.1] = torch.nan
    module = Program(mlp(10, 2), lambda net, batch: F.cross_entropy(net(batch[0].nan_to_num()), batch[1]))
    record = audit(module, loaders(x, y))
    assert found(record, "input-non-finite").severity == "info" and not alarms(record)


def test_finite_data_passes():
    assert status(audit(*classify(*table(100))), "input-non-finite") == "passed"
