"""A module whose validation metric follows a script, and which remembers the weights that each validation saw."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

DIP = [1.0, 0.5, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0, 1.1, 1.2]  # best at the third check


def rows(count=16):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return TensorDataset(x, x.sum(1, keepdim=True))


def data(batches=2):
    return DataLoader(rows(8 * batches), 8), DataLoader(rows(8), 8)


def weights_of(module):
    state = module.state_dict().items()
    return {name: (each.full_tensor() if hasattr(each, "full_tensor") else each).cpu().clone() for name, each in state}


def same(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)


def finite(weights):
    return all(each.isfinite().all() for each in weights.values())


class ScriptedMixin:
    """Logs `script[n]` at the nth validation, or nothing if that is None. The last value repeats."""

    def __init__(self, script=DIP, schedule=None, name="val_loss"):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))
        self.script, self.schedule, self.name = script, schedule, name
        self.checks, self.validated, self.tested = 0, {}, None
        self.checked_at = self.resumed_at = None

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self(batch[0])

    def on_validation_epoch_start(self):
        """Lightning 2.4 repeats the validation at which a checkpoint was saved. The same weights score the same."""
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.checks -= self.global_step == self.resumed_at
            self.checked_at, self.resumed_at = self.global_step, None

    def on_validation_batch_end(self, *args):
        if not self.trainer.sanity_checking:
            self.validated[self.checks] = weights_of(self)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            value = self.script[min(self.checks, len(self.script) - 1)]
            self.checks += 1
            if value is not None:
                self.log(self.name, value)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.mse_loss(self(batch[0]), batch[1]))

    def on_test_end(self):
        self.tested = weights_of(self)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["checks"] = self.checks, self.checked_at

    def on_load_checkpoint(self, checkpoint):
        self.checks, self.checked_at = checkpoint["checks"]
        self.resumed_at = self.checked_at

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        if self.schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.schedule(optimizer), "monitor": self.name}}


class Scripted(ScriptedMixin, L.LightningModule):
    pass


class Calibrated(Scripted):
    """Changes a buffer, a parameter and its extra state in the hooks around each validation."""

    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("threshold", torch.tensor(-1.0))
        self.temperature, self.epochs = nn.Parameter(torch.ones(1), requires_grad=False), 0

    def get_extra_state(self):
        return torch.tensor(self.epochs)

    def set_extra_state(self, state):
        self.epochs = int(state)

    def on_validation_epoch_start(self):
        super().on_validation_epoch_start()
        self.threshold.zero_()
        self.temperature.data.fill_(1)

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.threshold.fill_(self.checks + 100 * self.global_rank)
        self.temperature.data.fill_(2 + self.checks)

    def on_train_epoch_end(self):
        self.epochs += 1


class Ema(L.Callback):
    """Validates a moving average of one part of the model, and leaves the last one in it."""

    def __init__(self, part="net"):
        self.part, self.average = part, None

    def tensors(self, module):
        return [each for each in module.get_submodule(self.part).state_dict().values() if each.is_floating_point()]

    def on_fit_start(self, trainer, module):
        self.average = [each.clone() for each in self.tensors(module)]

    def on_train_batch_end(self, trainer, module, *args):
        self.average = [0.5 * old + 0.5 * new for old, new in zip(self.average, self.tensors(module))]

    def swap(self, trainer, module):
        module.state_dict()  # FSDP2 goes back to its shards
        held = [each.clone() for each in self.tensors(module)]
        for each, other in zip(self.tensors(module), self.average):
            each.copy_(other)
        self.average = held

    on_validation_start = on_validation_end = on_train_end = swap
