"""The summary in the terminal, and what `lightning-hacks report` adds to it."""

from pathlib import Path

import pytest

from lightning_hacks.cli import main
from lightning_hacks.core.findings import Check, Finding
from lightning_hacks.core.record import Record
from lightning_hacks.render import terminal

PASSED = [Check(f"fine-{index}", "passed") for index in range(40)]
MISSED = [Check(f"missed-{index}", "skipped", f"reason {index}") for index in range(12)]
IDLE = Check("rank-drift", "skipped", "there is one process", applies=False)
RUN = {"name": "version_3", "step": 120, "plan": {"steps": 940}, "updated": "2027-01-02T03:04:05+00:00"}


def lines(*checks, width=100, **rest):
    return terminal.as_text(terminal.summary(Record(checks=list(checks), **rest)), width).splitlines()


def printed(record, capsys):
    Path("report.json").write_text(record.to_json())
    assert main(["report", "report.json"]) == 0
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("width", [50, 80, 200])
def test_skips_take_one_line_and_leave_out_what_does_not_apply(width):
    tally, skips = lines(*PASSED, IDLE, *MISSED, width=width)
    assert tally.endswith("0 fired, 40 passed, 12 skipped") and skips.startswith("  skipped: missed-0, missed-1")
    assert skips.endswith("missed-11" if width == 200 else " more") and "rank-drift" not in skips


def test_a_reason_is_given_where_it_fits():
    assert lines(*PASSED, MISSED[0])[1:] == ["  skipped: missed-0 (reason 0)"]
    assert lines(*PASSED, IDLE)[1:] == []


def test_a_check_that_raised_is_not_lost_among_the_skips():
    broken = Check("plateau", "skipped", "the check failed: KeyError: 3", voided=True)
    ignored = Check("too-easy", "skipped", "ignored", voided=True)
    assert lines(*PASSED, *MISSED, broken, ignored)[1] == "  raised: plateau (the check failed: KeyError: 3)"
    assert len(lines(*PASSED, *MISSED, broken, ignored)) == 3


def test_a_run_with_almost_no_checks_says_so():
    assert "No check ran" in lines(IDLE)[1] and "Only 1 check ran" in lines(PASSED[0])[1]
    unseen = [Check(each.code, "skipped", "it is sharded") for each in MISSED]
    assert lines(*PASSED[:5], *unseen)[1].endswith("may have been missed. The main reason: it is sharded.")


def test_the_run_comes_right_under_the_tally():
    assert lines(*PASSED, sections={"run": RUN | {"status": "crashed"}})[1] == "  version_3: crashed at step 120 of 940"


def test_a_heading_tells_the_step_of_its_numbers_from_the_first_and_from_before_a_resume():
    findings = [
        Finding("plateau", "warning", "", step=40, updated_at=90),
        Finding("input-range", "warning", "", step=0, carried=True),
    ]
    assert lines(*PASSED, findings=findings)[1:] == [
        "  warning  plateau  step 90  first seen at step 40",
        "  warning  input-range  step 0  from before the resume, not checked again",
    ]


def test_the_report_command_gives_every_reason(capsys):
    shown = printed(Record(checks=[*PASSED, *MISSED, IDLE]), capsys)
    assert all(f"skipped: {each.code} ({each.reason})" in shown for each in MISSED)
    assert "not applicable: rank-drift (there is one process)" in shown


@pytest.mark.parametrize("status", ["running", "interrupted", "finished"])
def test_the_report_command_says_when_an_unfinished_run_was_last_written(status, capsys):
    shown = printed(Record(checks=PASSED, sections={"run": RUN | {"status": status}}), capsys)
    assert f"version_3: {status}" in shown and ("killed" in shown) == (status == "running")
    assert (RUN["updated"] in shown) == (status != "finished")


def test_the_report_command_keeps_a_page_of_the_users_own(capsys):
    Path("report.html").write_text("mine")
    printed(Record(checks=PASSED), capsys)
    assert "mine" in [each.read_text() for each in Path().glob("*.html")]
