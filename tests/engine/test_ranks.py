"""Real processes on gloo, over loopback. Each launch plays many scenarios, with any fault on the last rank alone."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from lightning_hacks import load_report
from tests.control.stopping_helpers import finite
from tests.helpers import ROOT, loads_state_for_tests

TIMEOUT = 240
FAULTS = ["missing_metric", "nan_metric", "nan_weights", "guarded_nan", "broken_check"]
PLAYS = {
    "ddp": [
        *("healthy", *FAULTS, "flat_rank", "absent_metric", "guarded_spike", "too_many_skips", "lone_finding"),
        *("drift", "unsharded_stream", "sharded_stream", "unbroken", "killed"),
    ],
    "fsdp": ["healthy", *FAULTS, "unbroken", "killed"],
    "nodes": ["healthy", *FAULTS, "unbroken", "killed"],
    "fork": ["healthy", *FAULTS, "too_many_skips", "unbroken", "killed", "resumed"],
    "spawn": ["healthy"],
    "cuda": ["healthy", *FAULTS, "drift"],
}
RANKS = {"ddp": 3, "fsdp": 2, "nodes": 2, "fork": 2, "spawn": 2, "cuda": 2}
# `ddp_fork` has the launcher of `ddp_spawn`, and spares each scenario its imports. This variable tests the real thing.
SPAWN = "spawn" if os.environ.get("TEST_SPAWN") else "fork"
PLAYS[SPAWN] = PLAYS["fork"]
KINDS = [
    "ddp",
    "fsdp",
    "nodes",
    SPAWN,
    pytest.param("cuda", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")),
]


@dataclass
class Job:
    folder: Path
    ranks: int
    exit_codes: list[int]

    def seen(self, scenario):
        """What rank 0 saw, once it is sure that all ranks ended on the same step, with the same error and findings."""
        paths = [self.folder / f"{scenario}-{rank}.json" for rank in range(self.ranks)]
        assert all(path.exists() for path in paths), self.output[-4000:]
        views = [json.loads(path.read_text()) for path in paths]
        assert len({repr((view["step"], view["error"], view["report"]["findings"])) for view in views}) == 1
        return views[0] | {"all": views}

    def parent(self, scenario):
        return json.loads((self.folder / f"{scenario}-parent.json").read_text())

    def findings(self, scenario, code):
        return [each for each in self.seen(scenario)["report"]["findings"] if each["code"] == code]

    def status(self, scenario, code):
        return next(each for each in self.seen(scenario)["report"]["checks"] if each["code"] == code)

    @property
    def output(self):
        return (self.folder / "output").read_text()


def launch(folder, kind, scenarios):
    worker = ["-m", "tests.engine.ranks_worker", kind, str(1 if kind == "nodes" else RANKS[kind]), *scenarios]
    commands = [[sys.executable, *worker]]
    if kind == "nodes":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            meeting = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}", "--nnodes=2"]
        commands = [
            [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={n}", *worker] for n in (0, 1)
        ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}
    environment = os.environ | loopback | {"PYTHONPATH": str(ROOT)}
    with ExitStack() as stack:
        output, processes = stack.enter_context(open(folder / "output", "a")), []
        for command in commands:
            options = {"cwd": folder, "env": environment, "stdout": output, "stderr": output}
            processes.append(subprocess.Popen(command, start_new_session=True, **options))
            stack.callback(end_group, processes[-1])
        return Job(folder, RANKS[kind], [process.wait(TIMEOUT) for process in processes])


def end_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Launches each kind of job once, when a test first asks for it."""
    done = {}

    def job(kind):
        if kind not in done:
            done[kind] = None  # a launch that hangs is not tried again by every test
            done[kind] = launch(tmp_path_factory.mktemp(kind), kind, PLAYS[kind])
        return done[kind] or pytest.fail(f"the {kind} job did not end")

    return job


def assert_stopped_with_the_best(seen):
    assert (seen["error"], seen["epoch"]) == (None, 5)
    assert seen["is_validated"] == [2]
    assert {view["weights"] for view in seen["all"]} == {seen["weights"]}


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_stop_together_and_end_with_the_best_weights(jobs, kind):
    job = jobs(kind)
    assert_stopped_with_the_best(job.seen("healthy"))
    assert job.status("healthy", "rank-duplicate")["status"] == job.status("healthy", "bad-step")["status"] == "passed"
    assert job.status("healthy", "rank-drift")["status"] == ("skipped" if kind == "fsdp" else "passed")


def test_the_parent_of_spawned_ranks_gets_the_best_weights(jobs):
    job = jobs("spawn")
    assert job.exit_codes == [0], job.output[-4000:]
    assert_stopped_with_the_best(job.seen("healthy"))
    assert job.parent("healthy") == {"error": None, "weights": job.seen("healthy")["weights"]}


@loads_state_for_tests
def test_spawned_ranks_that_test_without_a_model_get_the_best_weights(jobs):
    job = jobs(SPAWN)
    assert json.loads((job.folder / "tested.json").read_text()) == job.seen("healthy")["weights"]


@pytest.mark.parametrize("scenario", ["nan_metric", "nan_weights", "too_many_skips"])
def test_spawned_ranks_that_fail_tell_the_parent_and_finish_the_report(jobs, scenario):
    job = jobs(SPAWN)
    assert job.seen(scenario)["error"] in job.parent(scenario)["error"]
    assert load_report(job.folder / scenario).sections["crash"] == job.seen(scenario)["error"]
    assert (job.folder / scenario / "report.html").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_metric_that_one_rank_lacks_is_taken_from_the_others(jobs, kind):
    assert_stopped_with_the_best(jobs(kind).seen("missing_metric"))


def test_a_metric_that_all_ranks_lack_is_refused_by_all(jobs):
    assert "`val_loss` which is not available" in jobs("ddp").seen("absent_metric")["error"]


def test_one_flat_rank_does_not_stop_a_run_whose_mean_improves(jobs):
    seen = jobs("ddp").seen("flat_rank")
    assert seen["epoch"] == 6
    assert seen["report"]["best"]["value"] == pytest.approx((0.5 + 0.5 + 1) / 3)


@pytest.mark.parametrize("scenario", ["nan_metric", "nan_weights"])
@pytest.mark.parametrize("kind", KINDS)
def test_nan_on_one_rank_fails_all_and_spares_the_checkpoint(jobs, kind, scenario):
    job = jobs(kind)
    seen = job.seen(scenario)
    assert seen["error"].startswith("FindingError: non-finite-stop")
    assert seen["is_validated"] == [2]
    assert finite(weights_in(job.folder / scenario / "last.ckpt"))
    if scenario == "nan_metric":
        assert [each["rank"] for each in job.findings(scenario, "non-finite-stop")] == [job.ranks - 1]


def weights_in(checkpoint):
    if checkpoint.is_dir():
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        dcp_to_torch_save(checkpoint, checkpoint := checkpoint.with_suffix(".whole"))
    return torch.load(checkpoint)["state_dict"]


@pytest.mark.parametrize(
    ("kind", "scenario"), [*((kind, "guarded_nan") for kind in KINDS[:-1]), ("ddp", "guarded_spike")]
)
def test_all_ranks_skip_one_ranks_bad_step(jobs, kind, scenario):
    job = jobs(kind)
    assert_stopped_with_the_best(job.seen(scenario))
    assert all(view["finite"] for view in job.seen(scenario)["all"])
    (finding,) = job.findings(scenario, "bad-step")
    assert (finding["rank"], finding["evidence"]["skipped"]) == (job.ranks - 1, 1)
    assert [path.stem[-6:] for path in (job.folder / scenario / "bad-steps").iterdir()] == [f"rank-{job.ranks - 1}"]
    assert not job.findings(scenario, "rank-drift")


def test_too_many_skips_end_all_ranks(jobs):
    seen = jobs("ddp").seen("too_many_skips")
    assert "on rank 2" in seen["error"]
    assert all(view["finite"] for view in seen["all"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_check_that_raises_on_one_rank_is_skipped_on_all(jobs, kind):
    job = jobs(kind)
    assert_stopped_with_the_best(job.seen("broken_check"))
    assert "ZeroDivisionError" in job.status("broken_check", "oscillation")["reason"]


def test_a_finding_on_one_rank_is_reported_once_by_its_rank_and_stops_all(jobs):
    job = jobs("ddp")
    assert job.seen("lone_finding")["step"] == 8
    assert [each["rank"] for each in job.findings("lone_finding", "divergence")] == [2]
    assert job.output.count("Planted.") == 1


def test_a_replica_that_drifts_is_named(jobs):
    (finding,) = jobs("ddp").findings("drift", "rank-drift")
    assert (finding["rank"], finding["evidence"]["parameters"]) == (2, ["net.3.weight"])


def test_an_unsharded_stream_is_found_and_a_sharded_one_passes(jobs):
    job = jobs("ddp")
    assert "All 3 ranks" in job.findings("unsharded_stream", "rank-duplicate")[0]["message"]
    assert job.status("sharded_stream", "rank-duplicate")["status"] == "passed"


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_run_that_is_resumed_after_one_rank_was_killed_ends_like_an_unbroken_one(jobs, kind):
    job = jobs(kind)
    if kind == SPAWN:  # the parent outlives its ranks
        assert "SIGKILL" in job.parent("killed")["error"]
    else:
        assert all(job.exit_codes)
        assert not any(launch(job.folder, kind, ["resumed"]).exit_codes), job.output[-4000:]
    unbroken, resumed = job.seen("unbroken"), job.seen("resumed")
    assert 4 < unbroken["epoch"] < 30
    assert (resumed["step"], resumed["weights"]) == (unbroken["step"], unbroken["weights"])
