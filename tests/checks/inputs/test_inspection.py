"""The summary of a batch: from `inspect_data`, and from `BatchInspector` in a fit."""

import subprocess
import sys
from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import floats, sampled_from
from PIL import Image
from scipy.sparse import csr_array

from lightning_hacks import BatchInspector, Hacks, inspect_data
from lightning_hacks.checks.inputs import summary
from tests.helpers import Classifier, digits, fit, loaders, record_of


@dataclass(frozen=True)
class Example:
    image: torch.Tensor
    boxes: list
    caption: str


def by_name(rows):
    return {row["name"]: row for row in rows}


@given(
    arrays(np.float32, array_shapes(min_side=0), elements=floats(-1e6, 1e6, width=32) | sampled_from([np.nan, np.inf]))
)
def test_statistics_match_numpy_however_the_values_are_chunked(values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(summary, "CHUNK", 5)
        (row,) = summary.summarise(torch.from_numpy(values))
    finite = values[np.isfinite(values)].astype(float)
    assert (row["shape"], row["non_finite"]) == (list(values.shape), values.size - finite.size)
    for key in ("min", "max", "mean", "std"):
        assert row[key] == (pytest.approx(getattr(finite, key)(), abs=1e-6) if finite.size else None)


def test_any_nest_is_named_by_the_way_to_reach_it(capsys):
    example = Example(torch.ones(2, 3, requires_grad=True), [torch.zeros(1, 4), torch.zeros(0, 4)], "a cat")
    pair = namedtuple("Pair", "left right")(np.arange(6)[::-1], None)
    rows = by_name(inspect_data({"example": example, "pair": pair, "paths": ["a", "b"], "sizes": [1, 3]}))
    assert rows["x['example'].image"]["requires_grad"]
    assert rows["x['example'].boxes[1]"]["shape"] == [0, 4]
    assert rows["x['example'].caption"]["dtype"] == "str"
    assert rows["x['pair'].left"]["max"] == 5
    assert (rows["x['paths']"]["dtype"], rows["x['paths']"]["shape"]) == ("str", [2])
    assert rows["x['sizes']"]["mean"] == 2
    assert "x['paths']" in capsys.readouterr().out


def test_deep_lists_of_names_do_not_crowd_out_the_tensors():
    class Slotted:
        __slots__ = ("image", "meta", "unset")

    batch = Slotted()
    batch.meta, batch.image = UserDict(files={"paths": ["a.png"] * 128}), Image.new("L", (3, 2), 7)
    rows = by_name(inspect_data([batch, torch.ones(2)]))
    assert {name: row["shape"] for name, row in rows.items()} == {
        "x[0].image": [2, 3],
        "x[0].meta['files']['paths']": [128],
        "x[1]": [2],
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.bfloat16,
        lambda x: x.to(torch.uint16),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x * 1j,
        lambda x: csr_array(x.numpy()),
        lambda x: torch.nested.nested_tensor([x[0], x[1]], layout=torch.jagged),
        lambda x: x.numpy().astype(">f4"),
        lambda x: x.numpy().astype(np.longdouble),
    ],
)
def test_every_kind_of_tensor_gives_the_same_statistics(convert):
    dense = torch.tensor([[0.0, 4.0], [0.0, 0.0]])
    (row,) = inspect_data(convert(dense))
    assert [row[key] for key in ("min", "max", "mean", "std")] == pytest.approx([0, 4, 1, 3**0.5])


def test_labels_are_counted_and_rows_are_bounded():
    assert inspect_data(torch.tensor([2, 0, 2]))[0]["classes"] == {"0": 1, "2": 2}
    assert inspect_data(torch.arange(1000))[0]["classes"]["other"] == 980
    assert inspect_data([torch.zeros(1)] * 500)[-1]["name"] == "and 436 more"


def test_names_stay_text(capsys):
    rows = inspect_data({"<b>[red]\x1b": torch.ones(1)})
    assert "<b>" not in rows._repr_html_() and "&lt;b&gt;" in rows._repr_html_()
    shown = capsys.readouterr().out
    assert "[red]" in shown and "\x1b" not in shown


def test_a_loader_is_refused_and_left_alone():
    with pytest.raises(TypeError, match=r"next\(iter"):
        inspect_data(loaders()[0])


def test_a_notebook_shows_the_table_once_a_cell():
    script = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell, shown = InteractiveShell.instance(ipython_dir="."), []
shell.display_pub.publish = lambda data, **_: shown.append(data["text/html"])
shell.run_cell("from lightning_hacks import inspect_data")
for cell in ("inspect_data([1.0])", "rows = inspect_data([1.0])", "rows", "rows"):
    shell.run_cell(cell, store_history=True)
    print(len(shown), file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True)
    assert result.stderr.split()[-4:] == ["1", "2", "3", "4"]


def test_the_first_batches_are_shown_as_served_and_as_they_enter_the_model(capsys):
    class Scaling(Classifier):
        def forward(self, x):
            return self.net(x / 255)

    x, y = digits()
    trainer = fit(Scaling(), loaders((255 * x).byte(), y, shuffle=False), BatchInspector(), max_steps=2)
    tables = record_of(trainer).sections["batches"]
    image, labels, entering = tables["train"]
    assert (image["dtype"], image["max"], image["classes"]) == ("uint8", 255, None)
    assert labels["classes"] == {str(label): count for label, count in enumerate(y[:32].bincount().tolist()) if count}
    assert (entering["enters"], entering["shape"], entering["max"]) == ("net.1", [32, 64], 1)
    assert tables["val"][0]["shape"] == [128, 1, 8, 8]
    assert capsys.readouterr().out.count("First training batch") == 1


def test_as_a_member_of_hacks_it_prints_no_table(capsys):
    assert record_of(fit(Classifier(), loaders(), Hacks(), max_steps=1)).sections["batches"]["train"]
    assert "First training batch" not in capsys.readouterr().out
