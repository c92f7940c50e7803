"""Faults in the model and its optimisation."""

import torch.nn.functional as F
from torch import nn
from torch.optim import Adam

from tests.zoo.case import STUCK, UNSTABLE, case
from tests.zoo.data import digits, houses, loaders, next_word_data, table_loaders, tones
from tests.zoo.modules import (
    Binary,
    Classifier,
    LanguageModel,
    ManualClassifier,
    Regressor,
    Transformer,
    adam,
    cnn,
    linears,
    mlp,
    pretrained,
    sgd,
    tone_net,
)


class RowReader(nn.Module):
    """A time-major GRU that reads an 8x8 image row by row."""

    def __init__(self, to_time_major):
        super().__init__()
        self.to_time_major, self.gru, self.head = to_time_major, nn.GRU(8, 32), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.gru(self.to_time_major(x.squeeze(1)))[0][-1])


@case("batch-mixing", STUCK)
def view_instead_of_transpose(bug=True):
    """`view` turns [B, T, C] into [T, B, C], which deals each sequence out among the other samples."""
    net = RowReader((lambda x: x.view(8, -1, 8)) if bug else (lambda x: x.transpose(0, 1)))
    return Classifier(net, adam(5e-3)), *loaders(*digits())


@case("batch-mixing")
def attention_softmax_over_batch(bug=True):
    """Attention pooling takes its softmax over dim 0; the model still learns."""

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.score, self.head = nn.Conv1d(1, 16, 9), nn.Linear(16, 1, bias=False), nn.Linear(16, 4)

        def forward(self, x):
            frames = self.conv(x).relu().transpose(1, 2)
            return self.head((self.score(frames).softmax(0 if bug else 1) * frames).sum(1))

    return Classifier(Pooled(), adam(4e-3)), *loaders(*tones())


@case("causal-leak", "label-shortcut plateau")
def causal_mask_missing(bug=True):
    """A next-word transformer gets a padding mask but no causal mask, and learns to copy."""
    return LanguageModel(Transformer(causal=not bug), adam(8e-3)), *next_word_data()


@case("degenerate-norm", f"batch-mixing oscillation loss-spike {STUCK}", max_epochs=5, limit_train_batches=80)
def batchnorm_over_two_samples(bug=True):
    """BatchNorm1d at batch size 2 turns every feature into plus or minus one."""
    net = mlp(8, 48, 1, norm=nn.BatchNorm1d if bug else nn.LayerNorm)
    return Regressor(net), *table_loaders(*houses(), batch=2)


@case("degenerate-norm", f"no-gradient vanishing-gradient dead-units update-ratio {STUCK}")
def layernorm_on_scalar_output(bug=True):
    """LayerNorm(1) after the last layer replaces every prediction with its bias."""
    return Regressor(mlp(8, 48, 1).append(nn.LayerNorm(1) if bug else nn.Identity())), *table_loaders(*houses())


@case("logit-mismatch", "plateau")
def softmax_before_cross_entropy(bug=True):
    """The network ends in Softmax and the loss applies another, so it cannot fall below 1.46."""
    return Classifier(cnn().append(nn.Softmax(1) if bug else nn.Identity()), adam(4e-3)), *loaders(*digits())


@case("logit-mismatch negative-loss", "divergence exploding-gradient at-chance")
def logits_into_nll(bug=True):
    """`nll_loss` is given raw logits, and heads for minus infinity."""

    class Model(Classifier):
        def loss(self, logits, y):
            return F.nll_loss(logits if bug else logits.log_softmax(1), y)

    return Model(mlp(64, 48, 10)), *loaders(*digits())


@case("loss-broadcast", STUCK)
def column_against_vector(bug=True):
    """[N, 1] predictions meet [N] targets in `mse_loss`, so the model learns the mean."""

    class Model(Regressor):
        def forward(self, features):
            return self.net(features) if bug else self.net(features)[:, 0]

    return Model(mlp(8, 48, 1)), *table_loaders(*houses())


@case("initial-loss")
def unit_normal_init(bug=True):
    """Weights drawn from N(0, 1) start the loss near 20 instead of ln 10."""
    net = mlp(64, 64, 10)
    for layer in linears(net) if bug else ():
        nn.init.normal_(layer.weight)
    return Classifier(net, adam(3e-3)), *loaders(*digits())


@case("eval-mode")
def pretrained_left_in_eval(bug=True):
    """A trainable backbone arrives in eval mode and is fine-tuned with dropout and BatchNorm off."""
    x, y = digits()
    return Classifier(nn.Sequential(pretrained(x, y).train(not bug), nn.Linear(48, 10)), adam(1e-3)), *loaders(x, y)


@case("eval-mode")
def functional_dropout_in_validation(bug=True):
    """`F.dropout` lacks `training=self.training`, so it stays on in validation."""

    class Model(Classifier):
        def forward(self, x):
            hidden = self.net[:-1](x)
            return self.net[-1](F.dropout(hidden, 0.5) if bug else F.dropout(hidden, 0.5, self.training))

    return Model(mlp(64, 48, 10)), *loaders(*digits())


@case("no-gradient", "plateau")
def features_detached(bug=True):
    """Features are detached for plotting and the head consumes the detached copy."""

    class Model(Classifier):
        def forward(self, x):
            features = self.net[:-1](x)
            return self.net[-1](features.detach() if bug else features)

    return Model(tone_net(), adam(5e-3)), *loaders(*tones())


@case("not-optimized", f"stale-gradient {STUCK}")
def head_missing_from_optimizer(bug=True):
    """The optimizer is given the backbone only; the new head keeps its random weights."""
    return Classifier(cnn(), lambda m: Adam((m.net[:-1] if bug else m).parameters(), 2e-3)), *loaders(*digits())


@case("dead-units", f"no-gradient vanishing-gradient update-ratio {STUCK}")
def prior_bias_on_every_layer(bug=True):
    """A negative prior meant for the output bias is applied to all layers and switches the ReLUs off."""
    net = mlp(8, 48, 48, 1)
    for layer in linears(net) if bug else linears(net)[-1:]:
        nn.init.constant_(layer.bias, -1.5)
    x, y = houses()
    return Binary(net, adam(3e-3)), *loaders(x, y > 0.7)


@case("vanishing-gradient", f"update-ratio dead-units {STUCK}")
def deep_sigmoid_stack(bug=True):
    """Ten sigmoid layers shrink the gradient by many orders of magnitude before it reaches the first."""
    net = mlp(64, *[32] * (10 if bug else 1), 10, act=nn.Sigmoid)
    return Classifier(net, sgd(0.05, momentum=0.9)), *loaders(*digits())


@case("exploding-gradient", f"initial-loss {UNSTABLE} {STUCK}")
def residual_stack_without_norm(bug=True):
    """Twelve unnormalised residual blocks multiply activations and gradients; Adam hides the size."""

    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    blocks = [Block(nn.Identity() if bug else nn.LayerNorm(24), nn.Linear(24, 24), nn.GELU()) for _ in range(12)]
    for block in blocks if bug else ():
        nn.init.normal_(block[1].weight, std=0.5)
    return Regressor(nn.Sequential(nn.Linear(8, 24), *blocks, nn.Linear(24, 1)), adam(1e-3)), *table_loaders(
        *houses(1100)
    )


@case("stale-gradient", f"exploding-gradient update-ratio dead-units overfitting {UNSTABLE} {STUCK}")
def zero_grad_forgotten(bug=True):
    """Manual optimisation never calls `zero_grad`, so each step applies the sum of all past gradients."""

    class Model(ManualClassifier):
        def training_step(self, batch, batch_idx):
            self.update(*batch)

    return (Model if bug else ManualClassifier)(mlp(64, 48, 10), sgd(0.1)), *loaders(*digits())


@case("update-ratio", STUCK)
def learning_rate_tiny(bug=True):
    """Adam runs at 2e-7 instead of 2e-3."""
    return Classifier(cnn(), adam(2e-7 if bug else 2e-3)), *loaders(*digits())


@case("update-ratio", f"dead-units exploding-gradient vanishing-gradient no-gradient {UNSTABLE} {STUCK}")
def learning_rate_huge(bug=True):
    """Adam runs at a learning rate of 1."""
    return Classifier(mlp(64, 48, 10, act=nn.Tanh), adam(1.0 if bug else 2e-3)), *loaders(*digits())
