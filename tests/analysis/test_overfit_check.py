import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_hacks import overfit_check
from tests.helpers import fit
from tests.programs import Manual, Program, apply, mlp, pixels, table


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return next(iter(pixels(batch_size=8)))


def regularised():
    return mlp().insert(1, nn.BatchNorm1d(32)).insert(3, nn.Dropout())


def test_a_sound_model_fits_and_is_left_as_it_was(batch, capsys):
    module = Program(regularised()).eval()
    before, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    result = overfit_check(module, batch)
    assert result and result.example.fitted and result.batch.best <= result.batch.goal < result.batch.first
    assert "One batch: fitted. The cross-entropy went from" in capsys.readouterr().out
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(random, torch.get_rng_state())
    assert not any(part.training for part in module.modules())
    assert all(weight.grad is None for weight in module.parameters())


@pytest.mark.parametrize("trained", [False, True])
def test_manual_optimisation_with_and_without_a_trainer(batch, trained):
    module = Manual(mlp())
    if trained:
        fit(module, (pixels(),), max_steps=1)
    assert overfit_check(module, batch, lr=0.02)


@pytest.mark.parametrize(
    "loss",
    [
        lambda net, b: F.cross_entropy(net(b[0]), b[1], label_smoothing=0.1) + 5,
        lambda net, b: F.mse_loss(net(b[0] + torch.randn_like(b[0]))[:, 0], b[1].float()),
        lambda net, b: (net(b[0]).sum(1) - 3).pow(4).mean(),
    ],
)
def test_floors_noise_and_unknown_losses(batch, loss):
    assert overfit_check(Program(mlp(), loss), batch, lr=0.02)


def test_a_model_that_ignores_its_input_fits_one_example_only(batch):
    result = overfit_check(Program(mlp().insert(0, apply(torch.ones_like))), batch, steps=40, lr=0.02)
    assert (bool(result), result.example.fitted, result.batch.fitted) == (False, True, False)
    assert "Check that the input reaches the output" in str(result)


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (lambda: mlp().append(nn.Softmax(1)), "cross_entropy wants logits"),
        (lambda: mlp().insert(2, apply(lambda x: x.detach() * 0)), "No gradient reaches net.0"),
        (lambda: mlp().append(apply(torch.Tensor.detach)), "The loss has no gradient"),
        (lambda: mlp().append(apply(torch.log)), "The loss became nan"),
    ],
)
def test_a_failure_says_what_was_seen(batch, net, words):
    result = overfit_check(Program(net()), batch, steps=10)
    assert not result
    assert words in str(result)


def test_a_batch_with_no_single_example_is_still_judged():
    x, y = next(iter(table()))
    module = Program(mlp(8, 32, 1), lambda net, b: F.mse_loss(net(b[0])[:4, 0], b[1]))
    result = overfit_check(module, (x, y[:4]), lr=0.02)
    assert (bool(result), result.example.fitted) == (True, None)
    assert "not tried" in str(result)


def test_wrong_arguments_say_what_to_pass(batch):
    for error, words, arguments, options in [
        (TypeError, "needs a LightningModule", (mlp(), batch), {}),
        (TypeError, r"next\(iter\(loader\)\)", (Program(mlp()), pixels()), {}),
        (TypeError, "Did you mean 'steps'", (Program(mlp()), batch), {"step": 3}),
        (ValueError, "at least 1", (Program(mlp()), batch), {"steps": 0}),
        (ValueError, "no trainable parameter", (Program(mlp().requires_grad_(False)), batch), {}),
        (ValueError, "shapes cannot be multiplied", (Program(mlp(3, 10)), batch), {}),
    ]:
        with pytest.raises(error, match=words):
            overfit_check(*arguments, **options)
