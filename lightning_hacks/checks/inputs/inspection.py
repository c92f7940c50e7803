"""A summary of any tensor or nest of tensors, outside a Trainer."""

import sys
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lightning_hacks.checks.inputs.summary import Row, summarise
from lightning_hacks.core.findings import names_unknown_arguments
from lightning_hacks.render import batches, terminal


class DataSummary(list[Row]):
    """The rows that `inspect_data` showed, a dict for each tensor."""

    _shown_in_cell: int | None = None

    def __str__(self) -> str:
        return terminal.as_text(batches.table(self))

    def _repr_html_(self) -> str:
        return batches.html_table(self)

    def _ipython_display_(self) -> None:
        """Once a cell: `inspect_data` shows the table, and as a cell's last line it would be shown again."""
        shell = _shell()
        if shell.displayhook.is_active and self._shown_in_cell == shell.execution_count:
            self._shown_in_cell = None
        else:
            sys.modules["IPython.display"].display({"text/html": self._repr_html_(), "text/plain": str(self)}, raw=True)


@names_unknown_arguments
def inspect_data(x: Any, name: str = "x") -> DataSummary:
    """Print and return the dtype, shape, device, range, mean, spread and non-finite count of each tensor in `x`.

    Args:
        x: A tensor or array, or any nest of them: tuples, dicts, dataclasses, lists.
        name: What to call `x` in the table.
    """
    if isinstance(x, DataLoader | Dataset):
        raise TypeError(f"inspect_data takes a batch or a sample, not a {type(x).__name__}: pass next(iter(data)).")
    summary = DataSummary(summarise(x, name))
    if (shell := _shell()) is None:
        terminal.show(batches.table(summary))
    else:
        summary._ipython_display_()
        summary._shown_in_cell = shell.execution_count
    return summary


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
