"""Fit each program of a zoo under `Hacks()` and score what it reports.

    python -m benchmarks.zoo [CASES.py] [--only SUBSTRING] [--identical]

Without a file it takes the zoo in `tests/zoo`. Only warnings and errors count. `--identical` also fits each
program bare and compares the weights, the RNG state and the logged metrics.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import lightning as L
import torch

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def load_cases(path):
    if path is None:
        return importlib.import_module("tests.zoo").CASES
    spec = importlib.util.spec_from_file_location("cases", path)
    module = sys.modules["cases"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.CASES


def fit(case, callbacks):
    module, train, val = case.build()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        trainer = L.Trainer(accelerator="cpu", callbacks=callbacks, **QUIET, **case.trainer)
        trainer.fit(module, train, val)
    return {**module.state_dict(), **trainer.callback_metrics, "rng": torch.get_rng_state()}


def watched_fit(case):
    """The final state, and the codes reported as a warning or an error."""
    from lightning_hacks import Hacks

    with tempfile.TemporaryDirectory() as folder:
        state = fit(case, [Hacks(dirpath=folder)])
        findings = json.loads(Path(folder, "report.json").read_text())["findings"]
    return state, {finding["code"] for finding in findings if finding["severity"] != "info"}


def same(watched, bare):
    return all(
        key in watched and torch.equal(watched[key].nan_to_num(), value.nan_to_num()) for key, value in bare.items()
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?")
    parser.add_argument("--only", default="")
    parser.add_argument("--identical", action="store_true")
    parser.add_argument("--recall", type=float, default=0.95, help="share of faults that must be named")
    parser.add_argument("--alarms", type=int, default=0, help="healthy programs that may raise an alarm")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)

    cases = [case for case in load_cases(args.cases) if args.only in case.name]
    faulty = sum(bool(case.expect) for case in cases)
    caught = alarmed = strayed = changed = 0
    for case in cases:
        state, codes = watched_fit(case)
        stray = codes - {*case.expect, *case.allow}
        hit = bool(codes & set(case.expect))
        moved = args.identical and not same(state, fit(case, []))
        caught += hit
        alarmed += bool(stray) and not case.expect
        strayed += bool(stray) and bool(case.expect)
        changed += moved
        problems = [f"missed {'/'.join(case.expect)}"] * (bool(case.expect) and not hit)
        problems += [f"false alarm {code}" for code in sorted(stray)] + ["training changed"] * moved
        if problems:
            print(f"{case.name}: {', '.join(problems)}", flush=True)

    print(
        f"named {caught}/{faulty} faults ({strayed} with a stray code), "
        f"alarms on {alarmed}/{len(cases) - faulty} healthy" + (f", {changed} runs changed" if args.identical else "")
    )
    return caught >= args.recall * faulty and strayed <= 0.1 * faulty and alarmed <= args.alarms and not changed


if __name__ == "__main__":
    sys.exit(not main())
