import copy
import math
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from lightning_hacks import BadStepGuard, FindingError, Hacks, load_report
from lightning_hacks.control.guard.rules import StepHistory
from tests.control.stopping_helpers import Scripted, finite, rows, same, weights_of
from tests.helpers import Classifier, fit, loaders, record_of, status

BATCHES = list(DataLoader(rows(8 * 24), 8))
FAULTS = {
    "nan input": lambda x, y: [x * math.nan, y],
    "infinite target": lambda x, y: [x, y + math.inf],
    "loss spike": lambda x, y: [x, y + 1000],
    "nan gradient": lambda x, y: [x, y, torch.tensor(math.nan)],
    "gradient spike": lambda x, y: [x, y, torch.tensor(1e4)],
}


class Model(Scripted):
    """A third member of the batch multiplies the gradient, and leaves the loss as it is."""

    def __init__(self, **optimizer):
        super().__init__()
        self.optimizer = optimizer
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("constant", torch.ones(1).expand(3), persistent=False)

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        self.level = 0.9 * self.level + 0.1 * output.detach().mean()
        if len(batch) > 2 and output.requires_grad:
            output.register_hook(lambda gradient: gradient * batch[2])
        return F.mse_loss(output, batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, **self.optimizer)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), 0.01) for part in (self.net[:2], self.net[3])]


def planted(fault, *places):
    return [FAULTS[fault](*batch) if index in places else batch for index, batch in enumerate(BATCHES)]


def train(module, batches, *callbacks, **options):
    return fit(module, [DataLoader(batches, batch_size=None)], *callbacks, **options)


def assert_same_training(one, other):
    assert same(weights_of(one.lightning_module), weights_of(other.lightning_module))
    states = [[each.state_dict()["state"] for each in trainer.optimizers] for trainer in (one, other)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def scaled(scale):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))


@pytest.mark.parametrize("kind", [Model, Manual])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_batch_leaves_the_run_as_if_it_had_never_come(kind, fault):
    guarded = train(kind(), planted(fault, 15), guard := BadStepGuard())
    assert_same_training(guarded, train(kind(), BATCHES[:15] + BATCHES[16:]))
    assert guard.skipped == 1


@pytest.mark.parametrize("kind", [Model, Manual])
def test_probes_by_other_checks_are_not_taken_for_steps(kind):
    guarded = train(kind(), planted("nan input", 15), guard := BadStepGuard(), Hacks())
    assert_same_training(guarded, train(kind(), BATCHES[:15] + BATCHES[16:]))
    assert guard.skipped == 1


@pytest.mark.parametrize("place", [18, 19])
@pytest.mark.parametrize("fault", FAULTS)
def test_with_accumulation_the_whole_update_is_skipped(fault, place):
    guarded = train(Model(), planted(fault, place), BadStepGuard(dirpath="out"), accumulate_grad_batches=2)
    assert_same_training(guarded, train(Model(), BATCHES[:18] + BATCHES[20:], accumulate_grad_batches=2))
    assert len(torch.load("out/bad-steps/step-9-rank-0.pt")["batches"]) == 2


def test_a_validation_inside_a_poisoned_accumulation_sees_clean_buffers():
    module, train_loader = Model(), DataLoader(planted("nan input", 4)[:8], batch_size=None)
    fit(module, [train_loader, DataLoader(rows(), 16)], BadStepGuard(), accumulate_grad_batches=4, val_check_interval=1)
    assert all(map(finite, module.validated.values()))


@pytest.mark.skipif(not hasattr(L.pytorch.callbacks, "WeightAveraging"), reason="not in this Lightning")
def test_averaged_weights_stay_clean():
    module = Scripted()
    train(module, planted("nan input", 15), L.pytorch.callbacks.WeightAveraging(), BadStepGuard())
    assert finite(weights_of(module))


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_works_with_clipping(algorithm):
    options = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": algorithm}
    guarded = train(Model(), planted("nan input", 15), BadStepGuard(), **options)
    assert_same_training(guarded, train(Model(), BATCHES[:15] + BATCHES[16:], **options))


def test_the_batch_is_saved_and_named():
    batches = planted("loss spike", 15)
    train(Model(), batches, BadStepGuard(dirpath="out"))
    (finding,) = load_report("out").findings
    assert (finding.code, finding.step, finding.rank) == ("bad-step", 15, None)
    assert "out/bad-steps/step-15-rank-0.pt" in finding.message
    torch.testing.assert_close(torch.load("out/bad-steps/step-15-rank-0.pt")["batches"], [batches[15]])


def test_a_batch_that_cannot_be_saved_is_still_skipped():
    batches = copy.copy(BATCHES)
    batches[3] = {0: BATCHES[3][0] * math.nan, 1: BATCHES[3][1], "call": lambda: None}

    class Keyed(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step([batch[0], batch[1]], batch_idx)

    trainer = train(module := Keyed(), batches, BadStepGuard())
    assert "could not be saved" in record_of(trainer).findings[0].message
    assert finite(weights_of(module))


def test_too_many_skips_in_a_row_end_the_run_and_scattered_ones_do_not():
    train(Model(), planted("nan input", 2, 3, 5, 6, 8, 9), BadStepGuard(max_skips=3, max_saved=4, dirpath="scattered"))
    assert len(list(Path("scattered/bad-steps").iterdir())) == 4
    with pytest.raises(FindingError, match="3 in a row"):
        train(module := Model(), planted("nan input", 2, 3, 4), BadStepGuard(max_skips=3, dirpath="out"))
    assert finite(weights_of(module))
    assert load_report("out").findings[0].severity == "error"


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_own_overflows_are_left_to_it(fused):
    guard, plugins = BadStepGuard(max_skips=2), [scaled(2.0**24), scaled(2.0**24)]
    guarded = train(Model(fused=fused), BATCHES, guard, plugins=plugins[0])
    assert_same_training(guarded, train(Model(fused=fused), BATCHES, plugins=plugins[1]))
    assert plugins[0].scaler.get_scale() == plugins[1].scaler.get_scale() < 2.0**22
    assert guard.skipped == 0


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fault", ["nan input", "loss spike"])
def test_a_bad_batch_is_skipped_under_a_scaler(fault, fused):
    guard, module = BadStepGuard(), Model(fused=fused)
    trainer = train(module, planted(fault, 15), guard, plugins=scaled(8.0))
    assert (guard.skipped, trainer.precision_plugin.scaler.get_scale()) == (1, 8)
    assert finite(weights_of(module))
    assert {int(state["step"]) for state in trainer.optimizers[0].state.values()} == {23}


def test_gradients_that_no_scale_can_mend_end_the_run():
    with pytest.raises(FindingError, match="gradient norm was nan"):
        train(Model(), planted("nan gradient", *range(24)), BadStepGuard(), plugins=scaled(64.0))


def test_a_healthy_run_with_tiny_batches_is_untouched():
    trainers = []
    for callbacks in ([BadStepGuard()], []):
        torch.manual_seed(0)
        trainers.append(fit(Classifier(), loaders(batch_size=2)[:1], *callbacks, max_steps=400))
    assert_same_training(*trainers)
    assert status(record_of(trainers[0]), "bad-step") == "passed"


def test_sparse_gradients_lazy_layers_and_steps_without_a_loss():
    class Odd(Model):
        def __init__(self):
            super().__init__()
            self.net[1], self.table = nn.LazyBatchNorm1d(), nn.Embedding(3, 1, sparse=True)

        def training_step(self, batch, batch_idx):
            return None if batch_idx == 5 else super().training_step(batch, 0) + self.table(torch.tensor(0)).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    train(module := Odd(), planted("nan input", 15), guard := BadStepGuard())
    assert guard.skipped == 1
    assert finite(weights_of(module))


def test_the_history_survives_a_resume():
    train(Model(), BATCHES, BadStepGuard(), saver := ModelCheckpoint("ckpt"), enable_checkpointing=True)
    train(Model(), planted("loss spike", 0), guard := BadStepGuard(), max_epochs=2, ckpt_path=saver.best_model_path)
    assert guard.skipped == 1


def test_an_optimizer_that_counts_steps_of_its_own_does_not_see_the_skip():
    class Counting(torch.optim.SGD):
        def step(self, closure):
            closure()
            self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1

    module = Model()
    module.configure_optimizers = lambda: Counting(module.parameters())
    trainer = train(module, planted("nan input", 15), BadStepGuard())
    assert trainer.optimizers[0].param_groups[0]["steps"] == 23
    assert "optimizer_step" not in vars(trainer.precision_plugin)


def test_lbfgs_is_refused():
    module = Model()
    module.configure_optimizers = lambda: torch.optim.LBFGS(module.parameters())
    with pytest.raises(ValueError, match="LBFGS"):
        train(module, BATCHES, BadStepGuard())


@pytest.mark.parametrize("arguments", [{"max_skips": 0}, {"spike_factor": 1}, {"max_saved": -1}])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        BadStepGuard(**arguments)


def history_of(sizes):
    history = StepHistory()
    assert not any(history.judge([size], [size], 10) for size in sizes)
    return history


def test_a_hard_batch_in_a_converged_run_is_no_spike():
    history = history_of([2.0] * 10 + [1e-4] * 200)
    assert history.judge([30.0], [1e-4], 10)
    assert not history.judge([1.0], [1.0], 10)


def test_unfreezing_layers_is_no_spike():
    history = history_of([1.0] * 20)
    assert history.judge([1.0], [50.0], 10)
    assert not history.judge([1.0], [50.0], 10, trainable=5)


@given(st.lists(st.floats(1, 9), min_size=8, max_size=150), st.floats(1e-12, 1e12), st.integers(0, 2))
def test_a_spike_names_its_rank_at_any_scale(sizes, unit, rank):
    history = history_of([size * unit for size in sizes])
    losses = [unit * (100 if each == rank else 1) for each in range(3)]
    assert history.judge(losses, [unit] * 3, 10).rank == rank
    assert not history.judge(losses, [unit] * 3, None)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda_with_a_scaler_and_accumulation():
    options = {"accelerator": "cuda", "devices": 1, "precision": "16-mixed", "accumulate_grad_batches": 2}
    train(module := Model(fused=True), planted("nan input", 18), guard := BadStepGuard(), **options)
    assert guard.skipped == 1
    assert finite(weights_of(module))
