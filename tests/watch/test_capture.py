"""Steps that a recorder could disturb or lose sight of: each keeps its numbers, and gets its checks."""

import builtins
import sys

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

from lightning_hacks import Hacks, ModelProbe
from lightning_hacks.watch.record import flow, tracer
from tests.helpers import alarms, fit, record_of, status
from tests.programs import Manual, Net, Program, apply, finding, loader, mlp, pixels, watch
from tests.watch.twice import CHECKS, Small, assert_as_bare, splits, train, watched_reports, weights

PROBED = (*CHECKS, "batch-mixing")


def outcome(module):
    return weights(module), {name: value.item() for name, value in module.trainer.callback_metrics.items()}


def with_loss(loss):
    module = Small()
    module.loss = loss
    return module


class Labelled(torch.Tensor):
    """Returns its own kind through `as_subclass`, which raises under a dispatch mode."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result.as_subclass(cls) if type(result) is torch.Tensor else result


def padded_encoder():
    def forward(m, x):
        x = x.view(-1, 2, 8).repeat(1, 2, 1)
        padding = torch.arange(4) >= 3 + (x[:, :1, 0] > 0)
        return m.head(m.encoder(x, src_key_padding_mask=padding).mean(1))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    return Small(Net(forward, encoder=encoder, head=nn.Linear(8, 4)))


def own_generator():
    noise = torch.Generator().manual_seed(1)
    return Small(apply(lambda x: x + 0.1 * torch.randn(x.shape, generator=noise)), *mlp(16, 32, 4))


def swish(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


def own_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        hidden = m.body(x)
    return m.head(hidden.float().relu())


def on_a_default_device(m, x):
    with torch.device("cpu"):
        return m.body(x + torch.zeros(16))


def weighted_l1(net, batch):
    logits, hot = net(batch[0]), F.one_hot(batch[1], 4).float()
    return F.cross_entropy(logits, batch[1]) + F.l1_loss(logits, hot, weight=1 + 9 * hot)


def in_place(net, batch):
    batch[0].mul_(2)[:, :4] += 1
    return F.cross_entropy(net(batch.pop(0)), batch[0].sub_(1).add_(1))


def straight_through(x):
    x.data = x.data.sign()
    return x


STEPS = {
    "an argument that torch withholds from modes": lambda: with_loss(weighted_l1),
    "the fused path of attention": padded_encoder,
    "a tensor subclass": lambda: with_loss(lambda net, b: F.cross_entropy(net(b[0].as_subclass(Labelled)), b[1])),
    "a scripted network": lambda: Small(torch.jit.script(Small().net)),
    "a scripted function": lambda: Small(nn.Linear(16, 32), apply(torch.jit.script(swish)), nn.Linear(32, 4)),
    "a generator of its own": own_generator,
    "autocast of its own": lambda: Small(Net(own_autocast, body=nn.Linear(16, 32), head=nn.Linear(32, 4))),
    "a default device": lambda: Small(Net(on_a_default_device, body=mlp(16, 32, 4))),
    "writes to the batch": lambda: with_loss(in_place),
    "spectral norm": lambda: Small(nn.utils.spectral_norm(nn.Linear(16, 32)), nn.ReLU(True), nn.Linear(32, 4)),
    "data that is assigned": lambda: Small(nn.Linear(16, 32), apply(straight_through), nn.Linear(32, 4)),
    "manual optimisation": lambda: Manual(Small().net),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_numbers_stay_and_the_checks_run(name):
    assert_as_bare(lambda callbacks: outcome(train(STEPS[name](), callbacks)), checks=PROBED)
    assert not alarms(watched_reports()[0]) & {"batch-mixing", "input-range", "logit-mismatch"}


def test_the_methods_of_a_batchs_own_tensor_class_are_not_called():
    class Strict(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def reshape(self, *args):
            raise ValueError("the labels would not fit")

        detach = __getitem__ = reshape

    def program(callbacks):
        data = [
            DataLoader([(x.as_subclass(Strict), y) for x, y, _ in each], None, collate_fn=tuple) for each in splits()
        ]
        return weights(train(Small(), callbacks, data))

    assert_as_bare(program)


def test_a_fault_inside_torchscript_is_found():
    scripted = torch.jit.script(mlp().append(nn.Softmax(1)))
    record = watch(
        Hacks(), Program(scripted), loader(*(each * 255 if each.ndim > 1 else each for each in pixels().dataset[:]))
    )
    assert (finding(record, "input-range").subject, finding(record, "logit-mismatch").subject) == ("net.0", "net.2")


def test_transforms_are_left_to_themselves():
    def loss(net, batch):
        slope = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(batch[0])
        return F.cross_entropy(net(batch[0] + 0.1 * slope), batch[1])

    assert_as_bare(lambda callbacks: outcome(train(with_loss(loss), callbacks)))


class Kernel(torch.autograd.Function):
    """Fills its output past the dispatcher, as Triton does."""

    @staticmethod
    def forward(context, x):
        result = torch.zeros_like(x)
        result.numpy()[:] = x.detach().numpy() - x.detach().numpy().mean(0)
        return result

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize("kind", [Program, Manual])
def test_a_recording_that_does_not_reproduce_the_step_is_not_probed(kind):
    net = mlp().insert(2, apply(lambda x: x + Kernel.apply(x)))
    check = next(each for each in watch(ModelProbe(), kind(net)).checks if each.code == "batch-mixing")
    assert check.status == "skipped" and "do not reproduce" in check.reason


class Unlogged(Small):
    """Lightning's own `log` cannot be compiled."""

    steps = 0

    def log(self, *args, **kwargs):
        pass


def compiled_network(compile):
    module = Unlogged()
    module.net = compile(module.net, fullgraph=True)
    return module


def compiled_blocks(compile):
    return Unlogged(compile(nn.Linear(16, 32)), nn.ReLU(), compile(nn.Sequential(nn.Dropout(), nn.Linear(32, 4))))


def compiled_in_a_closure(compile):
    activation = compile(swish)
    return Unlogged(nn.Linear(16, 32), apply(lambda x: activation(x)), nn.Linear(32, 4))


def compiled_loss(compile):
    module = Unlogged()
    module.loss = compile(lambda net, batch: F.cross_entropy(net(batch[0]), batch[1]))
    return module


def compiled_by_hand(compile):
    return Manual(compile(Small().net))


COMPILED = [compiled_network, compiled_blocks, compiled_in_a_closure, compiled_loss, compiled_by_hand]


@pytest.mark.parametrize("build", [*COMPILED, lambda compile: compile(Unlogged())])
def test_a_compiled_region_is_compiled_as_often_and_its_inside_is_checked(build):
    def program(callbacks):
        torch.compiler.reset()
        counter, runs = CompileCounter(), []

        def backend(graph, inputs):
            compiled = counter(graph, inputs)
            return lambda *args: runs.append(1) or compiled(*args)

        trainer = fit(build(lambda x, **options: torch.compile(x, backend=backend, **options)), splits(), *callbacks)
        return weights(trainer.lightning_module), counter.frame_count, counter.op_count, len(runs)

    assert all(assert_as_bare(program, checks=PROBED))


def test_the_step_around_a_compiled_region_runs_once_and_a_fault_inside_it_is_found():
    class Counting(Program):
        def training_step(self, batch, batch_idx):
            steps.append(batch_idx)
            return super().training_step(batch, batch_idx)

    steps, net = [], mlp().insert(2, apply(lambda x: x - x.mean(0))).append(nn.Softmax(1))
    record = watch(ModelProbe(), Counting(torch.compile(net, backend="eager")))
    assert steps == [0, 1] and alarms(record) == {"batch-mixing", "logit-mismatch"}


def test_nothing_is_left_in_place_after_a_step_that_raises():
    def state():
        hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
        patched = (
            builtins.next,
            L.LightningModule.log,
            torch.overrides.has_torch_function,
            torch._C.ScriptMethod.__call__,
        )
        return patched, len(hooks), torch._C._len_torch_function_stack(), sys.getprofile()

    module, before = Program(torch.compile(mlp(3, 10), backend="eager")), state()
    with pytest.raises(RuntimeError, match=r"reduction dim|cannot be multiplied"):
        watch(Hacks(), module)
    assert state() == before and "training_step" not in {*vars(module), *vars(module.trainer.strategy)}


def test_a_broken_tracer_fails_in_strict_mode_and_otherwise_leaves_the_run_alone(monkeypatch):
    monkeypatch.setattr(flow.Flow, "origin", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(Small(), [Hacks()])
    monkeypatch.delenv("LIGHTNING_HACKS_STRICT")
    assert_as_bare(lambda callbacks: outcome(train(Small(), callbacks)), checks=["non-finite"])
    assert "ZeroDivisionError" in next(
        each.reason for each in watched_reports()[0].checks if each.code == "input-range"
    )


def test_a_step_of_very_many_calls_is_given_up(monkeypatch):
    monkeypatch.setattr(tracer, "MOST_CALLS", 3)
    check = next(each for each in watch(ModelProbe(), Program(mlp())).checks if each.code == "batch-mixing")
    assert (check.status, check.reason) == ("skipped", "the step makes more than 3 torch calls")


def test_a_decorated_step_without_an_index_is_called_as_lightning_would():
    class Decorated(Small):
        @torch.enable_grad()
        def training_step(self, batch):
            return self.loss(self.net, batch)

    assert_as_bare(lambda callbacks: outcome(train(Decorated(), callbacks)))


def test_a_batch_that_the_module_calls_off_leaves_no_stand_in():
    class Stopping(Small):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    assert_as_bare(lambda callbacks: outcome(train(Stopping(), callbacks)))


def test_a_second_stream_of_data_beside_the_trainers_raises_no_alarm():
    class SemiSupervised(Small):
        def on_train_start(self):
            self.unlabelled = iter(DataLoader(torch.randn(1000, 16), 8))

        def training_step(self, batch, batch_idx):
            return self.loss(self.net, batch) + 0.01 * self.net(next(self.unlabelled)).square().mean()

    record = record_of(train(SemiSupervised(), [Hacks()]).trainer)
    assert not alarms(record) and {status(record, code) for code in (*CHECKS, "split-leak")} == {"passed"}
