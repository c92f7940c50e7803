"""Hyperparameters in the report."""

import json

import numpy as np
import pytest

from lightning_hacks.core.settings import flattened

KEY = "3f9a1c77b2e04d58"


@pytest.mark.parametrize(
    "given",
    [
        {"secrets": {"openai": KEY}},
        {"api_keys": [KEY]},
        {"wandb_key": KEY},
        {"aws_session_token": KEY},
        {"credentials": {"key": KEY}},
        {"passwd": KEY},
        {"db_url": f"postgres://me:{KEY}@host/db"},
        {"index": f"https://me:{KEY * 20}@host/simple"},
        {"data": f"https://host/file?signature={KEY}"},
    ],
)
def test_secrets_are_hidden(given):
    assert KEY not in (shown := json.dumps(flattened(given))) and "(hidden)" in shown


def test_ordinary_settings_are_kept():
    plain = {"pad_token": "<pad>", "input_key": "pixel_values", "max_tokens": 512, "root": "s3://bucket/run-20240101"}
    given = plain | {"flag": np.bool_(True), "blocks": [{"width": 8}, {"width": 16}]}
    assert flattened(given) == plain | {"flag": True, "blocks.0.width": 8, "blocks.1.width": 16}


def test_a_cycle_is_cut():
    tree, chain = {"lr": 0.1}, []
    tree["parent"] = tree
    chain.append(chain)
    shown = flattened({"tree": tree, "chain": chain})
    assert shown["tree.lr"] == 0.1 and shown["chain"] == [["list"]] and len(shown) < 10
