"""Healthy programs, plain and suspicious."""

from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam, lr_scheduler
from torch.utils.data import TensorDataset

from tests.zoo.case import case
from tests.zoo.data import (
    MASK,
    PAD,
    TEXT,
    cancer,
    cells,
    digits,
    fabrics,
    houses,
    image_loaders,
    loaders,
    next_word_data,
    pair,
    sentences,
    split,
    table_loaders,
    tones,
)
from tests.zoo.modules import (
    Base,
    Binary,
    Classifier,
    LanguageModel,
    ManualClassifier,
    Regressor,
    Segmenter,
    Transformer,
    adam,
    cnn,
    mlp,
    pretrained,
    scheduled,
    tone_net,
)


@case()
def plain_image_classifier():
    """A small CNN on scaled, shuffled digits."""
    return Classifier(cnn()), *loaders(*digits())


@case()
def plain_binary_classifier():
    """An MLP on standardised clinical features with a mild 63:37 class ratio."""
    return Binary(mlp(30, 32, 1), adam(7e-4)), *loaders(*cancer(), batch=16)


@case()
def plain_regression_without_validation():
    """Tabular regression with no validation loader."""
    return Regressor(mlp(8, 48, 1)), table_loaders(*houses())[0], None


@case()
def plain_segmentation():
    """Binary segmentation of noisy discs."""
    return Segmenter(), *image_loaders(*cells())


@case()
def plain_language_model():
    """A causal transformer with right padding and labels of -100."""
    return LanguageModel(Transformer(causal=True), adam(1.5e-3)), *next_word_data()


@case()
def plain_manual_optimisation():
    """Manual optimisation that clears its gradients and returns nothing from the step."""
    return ManualClassifier(tone_net(), adam(3e-3)), *loaders(*tones())


@case()
def frozen_backbone_in_eval():
    """The backbone is deliberately frozen and in eval mode; only the head trains."""
    x, y = digits()
    net = nn.Sequential(pretrained(x, y).requires_grad_(False), nn.Linear(48, 10))
    return Classifier(net, lambda m: Adam(m.net[1].parameters(), 3e-3)), *loaders(x, y)


@case()
def token_ids_to_30000():
    """Inputs are padded integer ids up to 30,000, and most embedding rows never get a gradient."""
    y, words = torch.randint(2, (1600,)), 1 + torch.randperm(29_999)[:200]
    topical = torch.randint(40, (1600, 20)) + 40 * y[:, None]
    ids = words[torch.where(torch.rand(1600, 20) < 0.3, topical, torch.randint(200, (1600, 20)))]
    ids = ids * (torch.arange(20) < torch.randint(10, 21, (1600, 1)))
    net = nn.Sequential(nn.EmbeddingBag(30_000, 8, padding_idx=PAD), nn.Linear(8, 1))
    return Binary(net, adam(6e-3)), *loaders(ids, y)


@case()
def uint8_normalised_in_forward():
    """Batches hold uint8 pixels up to 255, which the module normalises itself."""

    class Model(Classifier):
        def forward(self, x):
            return self.net((x.float() - 128) / 40)

    x, y = fabrics()
    return Model(cnn(3, 6), adam(1e-3)), *loaders((x * 255).to(torch.uint8), y)


@case()
def sparse_one_hot_inputs():
    """Ten one-hot fields: 92% of the values are 0 and the rest are exactly 1."""
    x = F.one_hot(torch.randint(12, (2400, 10)), 12).flatten(1).float()
    score = x @ torch.randn(120)
    return Binary(mlp(120, 24, 1)), *loaders(x, score > score.median(), batch=48)


@case()
def batchnorm_network():
    """BatchNorm couples samples by design, and the bias before it harmlessly gets no gradient."""
    return Classifier(cnn(norm=nn.BatchNorm2d), adam(1e-3)), *loaders(*digits())


@case()
def in_batch_contrastive():
    """InfoNCE compares every sample with the rest of its batch, so larger validation batches score worse."""

    class Model(Base):
        def loss(self, views):
            a, b = (F.normalize(self.net(view), dim=1) for view in views)
            return F.cross_entropy(a @ b.T / 0.1, torch.arange(len(a), device=self.device))

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            self.log("val_nce", self.loss(batch))

    x, _ = digits()
    return Model(mlp(64, 64, 16), adam(3e-4)), *loaders(*(x - 0.3 + 0.3 * torch.randn_like(x) for _ in range(2)))


@case()
def gaussian_nll_below_zero():
    """A Gaussian negative log-likelihood rightly goes negative as the variance shrinks."""

    class Model(Regressor):
        def loss(self, batch):
            mean, log_var = self.net(batch["features"]).unbind(1)
            return F.gaussian_nll_loss(mean, batch["target"], log_var.exp())

    return Model(mlp(8, 48, 2)), *table_loaders(*houses())


@case()
def slow_warm_up():
    """The rate starts at zero and the loss barely moves for the first forty steps."""
    warm_up = partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: min(1, step / 100))
    return Classifier(cnn(), scheduled(3e-3, warm_up, "step")), *loaders(*digits())


@case()
def cosine_restarts():
    """The rate falls to almost zero every sixty steps, on purpose, and jumps back."""
    restarts = partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=60)
    return Classifier(tone_net(), scheduled(6e-3, restarts, "step")), *loaders(*tones())


@case(max_epochs=4, accumulate_grad_batches=4)
def gradient_accumulation():
    """Gradients survive for four batches and the weights move on only one of them."""
    return Classifier(mlp(64, 48, 10)), *loaders(*digits(), batch=8)


@case(precision="bf16-mixed")
def bf16_mixed_precision():
    """Activations are bfloat16, so repeated computations agree to only about three digits."""
    return Classifier(mlp(64, 48, 48, 10, norm=nn.LayerNorm), adam(7e-4)), *loaders(*digits())


@case()
def zero_initialised_head():
    """The last layer starts at zero, so on the first step no other layer has a gradient."""
    net = mlp(8, 48, 48, 1)
    nn.init.zeros_(net[-1].weight)
    nn.init.zeros_(net[-1].bias)
    return Regressor(net, adam(1e-3)), *table_loaders(*houses())


@case()
def sparse_mixture_of_experts():
    """Top-1 routing over eight experts leaves some of them without a gradient on most steps."""

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(8, 8), nn.ModuleList(nn.Linear(8, 1) for _ in range(8))
            self.shared = nn.Linear(8, 1)

        def forward(self, x):
            weight, choice = self.router(x).softmax(1).max(1, keepdim=True)
            out = self.shared(x)
            for index in choice.unique().tolist():
                rows = (choice[:, 0] == index).nonzero()[:, 0]
                out = out.index_add(0, rows, weight[rows] * self.experts[index](x[rows]))
            return out

    return Regressor(Experts(), adam(4e-3)), *table_loaders(*houses(900), batch=16)


@case()
def masked_language_model():
    """A masked language model is meant to see both directions, and most of its labels are -100."""

    class Model(LanguageModel):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if self.training:
                return dict(zip(TEXT, hide(batch["input_ids"], batch["attention_mask"])))
            return batch

    def hide(ids, keep):
        hidden = (torch.rand(ids.shape, device=ids.device) < 0.2) & keep.bool()
        return ids.masked_fill(hidden, MASK), keep, ids.masked_fill(~hidden, -100)

    train, val = split(*sentences(1300))
    return Model(Transformer(causal=False), adam(8e-3)), *pair(train, hide(*val), keys=TEXT)


@case()
def autoencoder():
    """The target is the input itself."""
    x = digits()[0].flatten(1)
    return Regressor(mlp(64, 32, 12, 32, 64, act=nn.GELU).append(nn.Sigmoid()), adam(3e-3)), *table_loaders(x, x)


@case()
def small_discrete_input_space():
    """Six yes/no answers allow 64 inputs, so rows repeat within and across the splits by nature."""
    x = torch.randint(2, (1600, 6)).float()
    signs = 2 * x - 1
    y = torch.bernoulli((2.5 * signs[:, 0] * signs[:, 1] + signs[:, 2:].sum(1)).sigmoid())
    return Binary(mlp(6, 32, 1), adam(4e-3)), *loaders(x, y)


@case()
def augmentation_on_train_only():
    """Only training images are flipped, jittered and partly erased, so validation looks easier."""

    class Augmented(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            flip, row, col = torch.randint(6, (3,)).tolist()
            x = (x.flip(2) if flip % 2 else x) + 0.25 * torch.randn_like(x)
            x[:, row : row + 3, col : col + 3] = 0
            return x, y

    x, y = fabrics()
    train, val = split((x - 0.5) / 0.16, y)
    return Classifier(cnn(3, 6), adam(1e-3)), *pair(Augmented(*train), val)


@case()
def mixup_and_label_smoothing():
    """Mixup blends samples on purpose and, with smoothing, holds the training loss above validation."""

    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            x, y = batch
            share, other = torch.distributions.Beta(0.4, 0.4).sample().item(), torch.randperm(len(x))
            logits = self(share * x + (1 - share) * x[other])
            smoothed = partial(F.cross_entropy, logits, label_smoothing=0.1)
            return share * smoothed(y) + (1 - share) * smoothed(y[other])

    return Model(cnn(), adam(1e-3)), *loaders(*digits())


@case(max_epochs=1, limit_train_batches=480, val_check_interval=80)
def batches_of_two():
    """At batch size 2 the step loss is very noisy while its trend falls steadily."""
    return Classifier(mlp(64, 48, 10), adam(2e-3)), *loaders(*digits(), batch=2)


@case()
def balanced_gan():
    """Both GAN losses hover at their chance values while the samples get better."""

    class GAN(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = mlp(4, 32, 2, act=nn.LeakyReLU), mlp(2, 32, 1, act=nn.LeakyReLU)

        def forward(self, n):
            return self.generator(torch.randn(n, 4, device=self.device))

        def judge(self, x, label):
            logits = self.critic(x)
            return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

        def training_step(self, batch, batch_idx):
            g_opt, d_opt = self.optimizers()
            fake = self(len(batch[0]))
            d_loss = (self.judge(batch[0], 1) + self.judge(fake.detach(), 0)) / 2
            d_opt.zero_grad()
            self.manual_backward(d_loss)
            d_opt.step()
            g_loss = self.judge(fake, 1)
            g_opt.zero_grad()
            self.manual_backward(g_loss)
            g_opt.step()
            self.log_dict({"d_loss": d_loss, "g_loss": g_loss})

        def validation_step(self, batch, batch_idx):
            real, fake = batch[0], self(len(batch[0]))
            self.log("val_sorted_gap", (real.sort(0).values - fake.sort(0).values).abs().mean())

        def configure_optimizers(self):
            return [
                Adam(net.parameters(), lr, (0.5, 0.999)) for net, lr in ((self.generator, 4e-4), (self.critic, 2e-3))
            ]

    return GAN(), *loaders(torch.randn(1600, 2) @ torch.tensor([[1.0, 0.6], [0.0, 0.8]]))
