"""A check of the user's own: one function, whose findings are treated as ours are."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lightning_hacks import FindingError, Hacks, Record, Rule, check, load_report
from lightning_hacks.cli import main
from lightning_hacks.render.html import page
from tests.helpers import Classifier, alarms, digits, fit, loaders, status
from tests.programs import Manual, Program, finding, mlp, pixels, watch

SMALL = Rule(
    code="small-batch",
    severity="warning",
    detects="Few <b>samples</b>.",
    why="Noise <i>grows</i>.",
    fix="Raise it.",
    explains=("class-imbalance",),
)


@check(SMALL)
def small_batch(step):
    size = len(step.targets)
    return SMALL.passed() if size >= 16 else SMALL.finding(f"Only {size}.", size=torch.tensor(size))


def short_fit(hacks, batch_size=8, **options):
    fit(Classifier(), loaders(batch_size=batch_size), hacks, limit_train_batches=5, **options)
    return hacks.report


class Fetching(Program):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class Popping(Program):
    def training_step(self, batch, batch_idx):
        return super().training_step([batch.pop(0).mul_(1), batch.pop().add_(1).sub_(1)], batch_idx)


@pytest.mark.parametrize("kind", [Program, Manual, Fetching, Popping])
def test_a_check_is_shown_the_real_step(kind):
    @check(SMALL)
    def note(step):
        seen.append((step.number, step.module, step.batch, step.loss, step.predictions, step.targets))

    seen, module, data = [], kind(mlp()), pixels()
    watch(Hacks(checks=[note]), module, data, steps=9, accumulate_grad_batches=1)
    assert [each[0] for each in seen] == [0, 1, 3, 7]
    for number, shown, batch, loss, predictions, targets in seen:
        x, y = list(data)[number]
        assert shown is module and torch.equal(batch[0], x) and torch.equal(batch[1], y) and torch.equal(targets, y)
        assert loss == F.cross_entropy(predictions, y) and not loss.requires_grad


def test_its_finding_is_in_the_terminal_the_file_and_the_page_like_ours(capsys):
    x, y = digits()[0], (torch.arange(1797) % 8 == 0).long()  # uneven classes, for a finding that this one explains
    data = loaders(x, y, batch_size=8, shuffle=False)
    fit(Classifier(), data, hacks := Hacks("out", checks=[small_batch]), limit_train_batches=5)
    report = hacks.report
    found = finding(report, "small-batch")
    assert (found.step, found.message, found.fix, found.evidence) == (0, "Only 8.", "Raise it.", {"size": 8})
    assert "warning  small-batch  step 0" in capsys.readouterr().out
    assert isinstance(report, Record) and report.to_json() == load_report("out").to_json()
    assert finding(report, "class-imbalance").caused_by == "small-batch"
    assert "Noise &lt;i&gt;grows" in page(load_report("out"))


def test_its_code_works_in_ignore_and_fail_on():
    assert status(short_fit(Hacks(checks=[small_batch], fail_on="small-batch"), 16), "small-batch") == "passed"
    assert status(short_fit(Hacks(checks=small_batch, ignore="small-batch")), "small-batch") == "skipped"
    with pytest.raises(FindingError, match="small-batch at step 0: Only 8"):
        short_fit(Hacks(checks=[small_batch], fail_on="small-batch"))


def test_it_cannot_disturb_the_data_or_the_random_streams():
    @check(SMALL)
    def careless(step):
        step.batch[0].normal_(), step.targets.zero_(), step.predictions.zero_(), step.loss.zero_()
        return SMALL.passed()

    def outcome(*checks):
        torch.manual_seed(0)
        hacks, module = Hacks(checks=checks), Classifier()
        fit(module, loaders(), hacks)
        return [each.tolist() for each in module.parameters()], hacks.report.sections["curves"]

    assert outcome(careless) == outcome()


def test_one_that_raises_or_lacks_its_data_is_skipped_and_the_others_go_on(monkeypatch):
    monkeypatch.delenv("LIGHTNING_HACKS_STRICT")
    broken, plain = (Rule(code=code, severity="info", detects="") for code in ("broken", "plain"))
    checks = [check(broken)(lambda step: 1 / 0), small_batch, check(plain)(lambda step: plain.passed())]
    record = watch(Hacks(checks=checks), Program(mlp(), lambda net, batch: net(batch[0]).square().mean()))
    reasons = {each.code: each.reason for each in record.checks}
    assert "ZeroDivisionError" in reasons["broken"] and "could not be told" in reasons["small-batch"]
    assert status(record, "plain") == "passed"


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: check(small_batch), r"@check\(MY_RULE\)"),
        (lambda: Hacks(checks=[print]), r"under @check\(RULE\)"),
        (lambda: Hacks(checks=["tests.helpers.nothing"]), "Cannot import the check"),
        (lambda: Hacks(checks=[small_batch], ignore=["smal-batch"]), "Did you mean 'small-batch'"),
        (
            lambda: Hacks(checks=[check(Rule(code="plateau", severity="info", detects=""))(lambda step: None)]),
            "Another",
        ),
        (lambda: Rule(code="a:b", severity="info", detects=""), "letters, digits and hyphens"),
        (lambda: Rule(code="a", severity="warn", detects=""), "Did you mean 'warning'"),
        (lambda: short_fit(Hacks(checks=[check(SMALL)(lambda step: False)])), "must return its rule's finding"),
        (lambda: Hacks().report, "no report yet"),
    ],
)
def test_mistakes_are_named(attempt, words):
    with pytest.raises((TypeError, ValueError, AttributeError), match=words):
        attempt()


def test_it_is_given_by_import_path_in_yaml():
    hacks = {
        "class_path": "lightning_hacks.Hacks",
        "init_args": {"checks": [f"{__name__}.small_batch"], "fail_on": ["small-batch"]},
    }
    config = {"model": {"class_path": f"{__name__}.WithData"}, "trainer": {"callbacks": [hacks], "max_steps": 2}}
    Path("config.yaml").write_text(json.dumps(config))
    with pytest.raises(FindingError, match="small-batch"):
        main(["fit", "--config", "config.yaml"])
    (saved,) = Path().rglob("version_0/config.yaml")
    assert f"{__name__}.small_batch" in saved.read_text()


class WithData(Classifier):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loaders(batch_size=8)[0]

    def val_dataloader(self):
        return loaders()[1]


@pytest.mark.timeout(120)
def test_the_parent_of_forked_ranks_has_the_report():
    hacks = pickle.loads(pickle.dumps(Hacks(checks=[small_batch])))
    assert "small-batch" in alarms(short_fit(hacks, devices=2, strategy="ddp_fork")) & alarms(hacks.report)
