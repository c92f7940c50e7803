"""The package's public names, as a user's interpreter and a type checker see them."""

import ast
from pathlib import Path

import pytest

import lightning_hacks
from tests.helpers import python


def test_a_type_checker_finds_every_public_name_where_the_interpreter_does():
    imports = [
        node
        for node in ast.walk(ast.parse(Path(lightning_hacks.__file__).read_text()))
        if isinstance(node, ast.ImportFrom)
    ]
    seen = {each.name: node.module for node in imports for each in node.names if each.name in lightning_hacks.__all__}
    assert seen == {name: getattr(lightning_hacks, name).__module__ for name in lightning_hacks.__all__}


def test_a_misspelt_name_is_refused_with_the_nearest():
    with pytest.raises(AttributeError, match="Did you mean 'Hacks'"):
        lightning_hacks.Hack  # noqa: B018


def test_reading_reports_and_rules_imports_no_torch():
    program = "import sys, lightning_hacks as h; print(len(h.Record().rules()) > 40, 'torch' in sys.modules)"
    assert python("-c", program).split() == ["True", "False"]
