"""Train a small classifier on real digits, and diagnose it."""

import argparse
import logging
import shlex
import warnings
from typing import Any

from lightning_hacks.core.findings import unknown

HUMAN_LEVEL = 0.01  # an assumption: nobody has measured people on these 8x8 digits

# name: what goes wrong, the data's arguments, the model's
BUGS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "pixels": ("pixels left at 0-255", {"scale": 255.0}, {}),
    "sorted": ("training data sorted by label and not shuffled", {"shuffle": False}, {}),
    "softmax": ("a softmax before cross_entropy", {}, {"softmax": True}),
    "high-lr": ("a learning rate of 1", {}, {"lr": 1.0}),
    "low-lr": ("a learning rate of 3e-8", {}, {"lr": 3e-8}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    bugs = "; ".join(f"{name}: {bug[0]}" for name, bug in BUGS.items())
    parser.add_argument("--bug", metavar="NAME", help=f"plant a mistake ({bugs})")
    parser.add_argument("--devices", type=int, default=1, help="CPU processes; more than one runs DDP")
    parser.add_argument("--epochs", type=int, default=20, help="the most to train for")
    parser.add_argument("--logdir", default="lightning_logs", help="where the logs and the report go")


def main(args: argparse.Namespace) -> int:
    if args.bug is not None and args.bug not in BUGS:
        raise ValueError(unknown("bug", args.bug, BUGS))
    if min(args.devices, args.epochs) < 1:
        raise ValueError("--devices and --epochs must be at least 1.")

    import lightning as L
    from lightning.pytorch.loggers import TensorBoardLogger

    from lightning_hacks import EarlyStopping, GapAnalysis, Hacks
    from lightning_hacks.demo.data import Digits
    from lightning_hacks.demo.models import DigitClassifier
    from lightning_hacks.render.terminal import say

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")  # advice on workers, which data this small does not need
    L.seed_everything(0, verbose=False)
    _, data_options, model_options = BUGS.get(args.bug, ("", {}, {}))
    gaps = GapAnalysis(human_level=HUMAN_LEVEL, human_assumed=True, budget=0.3)  # enough for curves in so short a run
    trainer = L.Trainer(
        accelerator="cpu",
        devices=args.devices,
        max_epochs=args.epochs,
        logger=TensorBoardLogger(args.logdir, name="demo"),
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[Hacks(), gaps, EarlyStopping("val_acc", mode="max")],
    )
    if trainer.is_global_zero:
        say("Training on MNIST digits pooled to 8x8, and judging on the UCI digits, which other people wrote.")
    trainer.fit(DigitClassifier(**model_options), datamodule=Digits(**data_options))
    if trainer.is_global_zero:
        say(f"  Dashboard: tensorboard --logdir {shlex.quote(args.logdir)}")
    return 0
