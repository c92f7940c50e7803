"""Refit the constants of `StopRule`, and score the fit on sources that it has not seen.

    python benchmarks/refit_stopping.py CURVES

CURVES is as for `stopping.py`. Each source in turn is left out of the fit of both the weights and the thresholds,
and its runs are then stopped by them. The constants printed last are fitted on all sources.
"""

import argparse
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit
from stopping import as_loss, decisions, first, premature_at, read_curves

from lightning_hacks.control.stopping import stop_rule

RISKS = sorted({0.01, 0.02, stop_rule.DEFAULT_RISK, 0.05, 0.1, 0.2})
PRICE = 1.4  # of one premature stop, in whole budgets saved: the slope of saving against risk near 4%
SHRINKAGE = 3e-4  # of the standardised weights; 1e-4 to 1e-3 score alike
POINTS = 80  # checks per run that the fit of the weights looks at. Thresholds and scores use every check.


@dataclass
class Run:
    """One curve: the signs at each check that the rule weighs, and the outcome of stopping there or, last, never."""

    source: str
    signs: np.ndarray
    saved: np.ndarray
    premature: np.ndarray


def replay(curve):
    loss = as_loss(curve)
    rule = stop_rule.StopRule(curve["mode"], len(loss))
    rule.threshold = np.inf
    signs, checks = [], []
    for index, gave_up in enumerate(decisions(rule, curve)):
        if gave_up or index == len(loss) - 1:
            checks.append(index)
            break
        if rule.evidence:
            signs.append(rule.evidence)
            checks.append(index)
    signs = np.reshape(signs, (-1, len(stop_rule.WEIGHTS)))
    return Run(curve["source"], signs, 1 - (np.array(checks) + 1) / len(loss), premature_at(loss)[checks])


def fit_weights(runs):
    """Maximise saving less the price of premature stops. A run has stopped with probability expit(top score so far)."""
    runs = [run for run in runs if len(run.signs)]
    picks = [np.linspace(0, len(run.signs), POINTS + 1).astype(int) for run in runs]
    signs = np.concatenate([run.signs[pick[:-1]] for run, pick in zip(runs, picks, strict=True)])
    reward = np.array([(run.saved - PRICE * run.premature)[pick] for run, pick in zip(runs, picks, strict=True)])
    sizes = Counter(run.source for run in runs)
    share = np.array([sizes[run.source] ** -0.25 for run in runs])  # so that the largest sources do not rule the fit
    gain = -np.diff(reward) * (share / share.sum())[:, None]
    scale = signs.std(0)
    standard = (signs - signs.mean(0)) / scale
    rows = np.arange(len(signs)).reshape(gain.shape)

    def gradient(constants):
        weights, bias = constants[:-1], constants[-1]
        scores = (standard @ weights + bias).reshape(gain.shape)
        top = np.maximum.accumulate(scores, 1)
        top_rows = np.maximum.accumulate(np.where(scores == top, rows, 0), 1)
        stopped = expit(top)
        slope = np.bincount(top_rows.ravel(), (-gain * stopped * (1 - stopped)).ravel(), len(signs))
        return np.append(slope @ standard + SHRINKAGE * weights, slope.sum())

    constants, momentum = np.append(np.zeros(len(scale)), -3), 0
    for _ in range(200):  # small steps: a line search jumps to the flat region where no run ever stops
        momentum = 0.9 * momentum + gradient(constants)
        constants -= 10 * momentum
    return constants[:-1] / scale


def fit_thresholds(runs, weights):
    """For each risk, the lowest threshold that stops no more than that share of the runs too early."""
    worst = [
        np.inf if run.premature[-1] else (run.signs @ weights)[run.premature[:-1]].max(initial=-np.inf) for run in runs
    ]
    return {risk: float(np.quantile(worst, 1 - risk, method="higher")) for risk in RISKS}


def outcome(run, weights, threshold):
    stop = first(np.append(run.signs @ weights > threshold, True))
    return run.saved[stop], run.premature[stop]


def main(path):
    runs = [replay(curve) for curve in read_curves(path)]
    left_out = {risk: [] for risk in RISKS}
    for source, size in Counter(run.source for run in runs).most_common():
        others = [run for run in runs if run.source != source]
        weights = fit_weights(others)
        for risk, threshold in fit_thresholds(others, weights).items():
            left_out[risk] += [outcome(run, weights, threshold) for run in runs if run.source == source]
        saved, premature = np.mean(left_out[stop_rule.DEFAULT_RISK][-size:], 0)
        print(f"{source}, {size} runs: saved {saved:.1%}, premature {premature:.1%}", flush=True)
    for risk, outcomes in left_out.items():
        saved, premature = np.mean(outcomes, 0)
        print(f"risk {risk}, sources left out: saved {saved:.1%}, premature {premature:.1%}")

    weights = fit_weights(runs).round(2)
    print("WEIGHTS =", tuple(weights.tolist()))
    print("THRESHOLDS =", {risk: round(each, 2) for risk, each in fit_thresholds(runs, weights).items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("curves", type=Path)
    main(parser.parse_args().curves)
