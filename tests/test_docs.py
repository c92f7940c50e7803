"""The docs and the notebooks run, and the generated page is current."""

import re

import lightning as L
import nbformat
import pytest
import torch
from nbclient import NotebookClient

from lightning_hacks.core.catalog import catalog
from lightning_hacks.render.manual import markdown
from tests.helpers import ROOT, Classifier, loaders

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", filter(blocks, PAGES), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page):
    torch.manual_seed(0)
    train_loader, val_loader = loaders()
    names = {"L": L, "torch": torch, "model": Classifier(), "train_loader": train_loader, "val_loader": val_loader}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    linked = {
        page: {(page.parent / link).resolve() for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())}
        for page in PAGES
    }
    assert [path for paths in linked.values() for path in paths if not path.exists()] == []
    assert set(PAGES[1:]) <= linked[PAGES[0]]


def test_the_rules_page_is_current():
    assert (ROOT / "docs/rules.md").read_text() == markdown(catalog().values()) + "\n"


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_stored_clean_and_shows_a_report_inline(path):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=240, kernel_name="python3").execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("<iframe" in each.get("text/html", "") for each in shown)
