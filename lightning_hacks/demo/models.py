"""Ordinary LightningModules, which know nothing of the callbacks that watch them."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_hacks.demo.data import mnist


class DigitClassifier(L.LightningModule):
    """An MLP with one hidden layer, for 8x8 digits.

    Args:
        width: Of the hidden layer.
        lr: AdamW's learning rate.
        softmax: End in a softmax, which is a mistake before `cross_entropy`.
    """

    def __init__(self, width: int = 128, lr: float = 3e-3, softmax: bool = False) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
        if softmax:
            self.net.append(nn.Softmax(1))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._evaluate("val", *batch)

    def test_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self._evaluate("test", *batch)

    def _evaluate(self, stage: str, images: Tensor, labels: Tensor) -> None:
        logits = self(images)
        accuracy = (logits.argmax(1) == labels).float().mean()
        self.log_dict({f"{stage}_loss": F.cross_entropy(logits, labels), f"{stage}_acc": accuracy}, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


class PretrainedClassifier(DigitClassifier):
    """Stands in for a downloaded model: it learns MNIST when it is built, which takes under a second.

    Args:
        width: Of the hidden layer, which is the `backbone`.
        lr: AdamW's learning rate for fine-tuning.
    """

    def __init__(self, width: int = 128, lr: float = 1e-2) -> None:
        super().__init__(width, lr)
        images, labels = mnist()
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        for rows in torch.randint(4000, (300, 128)):
            F.cross_entropy(self(images[rows]), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()

    @property
    def backbone(self) -> nn.Module:
        """What Lightning's `BackboneFinetuning` freezes."""
        return self.net[1]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Frozen weights are left out, since `BackboneFinetuning` adds them when their time comes."""
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], self.lr)
