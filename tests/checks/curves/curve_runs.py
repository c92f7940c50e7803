"""Small real training runs whose losses oscillate, each with a setting under which it does not."""

import torch
import torch.nn.functional as F
from torch import nn


def _train(net, optimizer, loss_of, steps):
    losses = []
    for _ in range(steps):
        loss = loss_of(net)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def overshooting_sgd(unstable, seed=0):
    """An L1 loss with a step that crosses the valley each time."""
    torch.manual_seed(seed)
    net, truth = nn.Linear(8, 1), torch.randn(8, 1) / 3

    def loss_of(net):
        x = torch.randn(128, 8) + 1
        return F.l1_loss(net(x), x @ truth + 0.1 * torch.randn(128, 1))

    return _train(net, torch.optim.SGD(net.parameters(), 0.3 if unstable else 0.004), loss_of, 200)


def heavy_momentum(unstable, seed=0):
    """Least squares with so much momentum that the weights ring around the minimum."""
    torch.manual_seed(seed)
    net, truth = nn.Linear(8, 1), torch.randn(8, 1)

    def loss_of(net):
        x = torch.randn(256, 8)
        return F.mse_loss(net(x), x @ truth + 0.3 * torch.randn(256, 1))

    return _train(net, torch.optim.SGD(net.parameters(), 0.003, momentum=0.995 if unstable else 0.5), loss_of, 300)


def gan(unstable, seed=0, steps=500):
    """A GAN on a shifted Gaussian. With Adam's default momentum and a high rate, the players chase each other."""
    torch.manual_seed(seed)
    generator, critic = (nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(), nn.Linear(16, out)) for out in (2, 1))
    settings = [(1e-2, 0.9), (1e-2, 0.9)] if unstable else [(4e-4, 0.5), (2e-3, 0.5)]
    g_opt, d_opt = (
        torch.optim.Adam(net.parameters(), lr, (beta, 0.999)) for net, (lr, beta) in zip((generator, critic), settings)
    )
    curves = {"d_loss": [], "g_loss": []}
    for _ in range(steps):
        real, fake = 1 + 0.5 * torch.randn(64, 2), generator(torch.randn(64, 2))
        d_loss = (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()) / 2
        d_opt.zero_grad()
        d_loss.backward()
        d_opt.step()
        g_loss = F.softplus(-critic(fake)).mean()
        g_opt.zero_grad()
        g_loss.backward()
        g_opt.step()
        curves["d_loss"].append(d_loss.item())
        curves["g_loss"].append(g_loss.item())
    return curves
