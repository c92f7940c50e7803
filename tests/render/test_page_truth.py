"""What the page says of its run, where its findings lead, and whether its names and numbers can be read."""

import json
import math
import re
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from lightning_hacks import diagnose, load_report
from lightning_hacks.core.findings import Check, Finding, Resolution
from lightning_hacks.core.record import Record
from lightning_hacks.render import figures, raster
from lightning_hacks.render.chart import Axis, precise, series
from lightning_hacks.render.html import page
from lightning_hacks.render.names import ClassNames
from tests.helpers import ROOT

PASSED = [Check(code, "passed") for code in ("plateau", "divergence", "too-easy")]
RUN = {
    "name": "version_3",
    "step": 120,
    "epoch": 1,
    "plan": {"steps": 940, "epochs": 10},
    "updated": "2031-05-06T07:08:09+02:00",
    "seed": 0,
    "settings": {"<b>lr": 0.003, "schedule": None},
}
LONG = [f"Tomato___Spider_mites_Two_spotted_leaf_disease_{end}" for end in ("early", "late")]
CJK = ["猫", "犬", "中華人民共和国北京市朝阳区的第一种鸟类", "中華人民共和国北京市朝阳区的第二种鸟类"]


def tone(shown):
    return re.search('id="verdict" class="(.*?)"', shown)[1]


def words(shown):
    return " ".join(re.sub("<style>.*</style>|<.*?>", " ", shown, flags=re.S).split())


@pytest.mark.parametrize("status", ["running", "interrupted", "crashed", "stopped", "finished"])
def test_only_a_run_that_came_to_its_end_is_green(status):
    shown = page(Record(checks=PASSED, sections={"run": RUN | {"status": status}}))
    assert (tone(shown) == "good") == ("No problems found" in shown) == (status in ("stopped", "finished"))
    assert ("was killed" in shown) == (status == "running")
    assert ("step 120 of 940" in words(shown)) == (status != "finished")
    for part in ("version_3", "step 120", "2031-05-06 07:08:09 UTC+02:00", "seed 0", "&lt;b&gt;lr 0.003"):
        assert part in words(shown)


def test_missed_checks_keep_a_run_from_being_green_and_those_that_do_not_apply_do_not():
    def shown(applies):
        return page(Record(checks=[*PASSED, *(Check(code, "skipped", "why", applies=applies) for code in "abc")]))

    assert tone(shown(True)) != "good" and "Only 3 of the 6 checks" in shown(True)
    assert tone(shown(False)) == "good" and "0 not checked" in words(shown(False))
    assert "Could not be checked" not in shown(False) and "Not about this kind of run: 3" in shown(False)


def test_a_finding_tells_its_steps_and_whether_it_was_checked_since_the_resume():
    shown = words(page(Record([Finding("variance", "warning", "A gap.", "More data.", step=47, updated_at=188)])))
    assert "step 188 first seen at step 47" in shown and "resume" not in shown
    shown = words(page(Record([Finding("input-range", "error", "Large.", "Divide.", step=0, carried=True)])))
    assert "not yet checked again" in shown and "first seen" not in shown and "Try next" not in shown


def test_a_symptom_that_outlasts_its_cause_is_still_open():
    record = Record()
    record.add([Finding("non-finite", "error", "", step=5), Finding("plateau", "warning", "", step=9)])
    assert record.findings[1].caused_by == "non-finite"
    record.add([Resolution("non-finite", step=20)])
    assert record.findings[1].caused_by is None and "<h1>Plateau" in page(record)


@pytest.mark.parametrize(
    ("code", "subject", "places"),
    [
        ("input-range", "net.1", ["batch-train-2", "samples-inputs"]),
        ("input-non-finite", "validation batch[0]", ["batch-val-0"]),
        ("label-shortcut", "batch[0] column 3", ["batch-train-0", "samples-inputs"]),
        ("class-imbalance", None, ["batch-train-1", "samples-confusion"]),
        ("dead-units", "net.1", ["layer-0", "drift-0"]),
        ("update-ratio", "Adam", ["layer-table"]),
        ("variance", None, ["gap-variance"]),
        ("loss-spike", "loss", ["curve-0"]),
        ("my-own", None, ["curve-0"]),
    ],
)
def test_a_finding_links_to_its_evidence_which_links_back(code, subject, places):
    record = load_report(ROOT / "tests/stored/format-1")
    record.findings = [Finding(code, "warning", "", subject=subject, step=20)]
    shown = page(record)
    assert re.findall('href="#(.*?)"', re.search("<article.*?</article>", shown, re.S)[0]) == places
    for place in places:
        assert 'href="#finding-1"' in shown.partition(f'id="{place}"')[2].partition(' id="')[0]


def test_todays_batch_is_no_evidence_for_what_has_ended():
    record = load_report(ROOT / "tests/stored/format-1")
    record.findings = [Finding("input-range", "error", "", subject="net.1", step=0, resolved_at=40)]
    assert 'href="#batch-' not in page(record)


def test_a_line_is_broken_where_the_loss_was_not_finite():
    loss = np.linspace(2, 1, 2000)
    loss[[500, 501, 1500]] = math.nan
    (chart,) = figures.curves(diagnose(loss), [])
    assert [len(stroke.pieces) for stroke in chart["layout"].strokes] == [3, 3] and len(chart["holes"]) == 2
    assert "no finite values" in page(diagnose([math.nan] * 9))


@pytest.mark.parametrize(
    "ends",
    [
        (1e-9, 3.3e-9),
        (-1.21e-12, -1.2e-12),
        (0, 2.5e12),
        (1000000.5, 1000000.7),
        (-1000000.7, -1000000.5),
        (1e12, 1.000001e12),
        (0, 1.5e6),
        (-0.00025, 0.00025),
        (0.99991, 0.99999),
    ],
)
def test_labels_are_short_and_with_their_note_give_the_exact_value(ends):
    axis = Axis.around(ends)
    marks, note = axis.ticks(5)
    factor, origin = re.fullmatch(r"(?:\N{MULTIPLICATION SIGN} (\S+))? ?(.*)", note).groups()
    origin = float(re.sub("[ ,]", "", origin).replace("\N{MINUS SIGN}", "-") or 0)
    assert len(marks) >= 2
    for place, label in marks:
        value = float(label.replace(",", "").replace("k", "e3").replace("M", "e6")) * float(factor or 1) + origin
        assert len(label) <= 6 and axis.place(value) == pytest.approx(place, abs=0.02)


@pytest.mark.parametrize(
    ("value", "difference", "shown"),
    [
        (1000000.5, 0.2, "1,000,000.50"),
        (1.23456e-9, 1e-12, "1.2346e-9"),
        (0.5, 3, "0.5"),
        (1.2345e12, 1e9, "1.2345e12"),
        (123456.0, 500, "123,456"),
        (2.0, math.nan, "2"),
    ],
)
def test_a_value_shows_the_digits_in_which_it_differs(value, difference, shown):
    assert precise(value, difference) == shown


def confusion(names):
    counts = np.eye(len(names), dtype=int).tolist()
    view = {"kind": "confusion", "name": "confusion", "title": "Matrix", "note": "", "counts": counts}
    return view | {"names": names, "classes": [*enumerate(names)]}


@pytest.mark.parametrize("names", [LONG, CJK, ["crane", "crane"], ["a" * 90 + "b", "a" * 90 + "c", "a" * 90]])
@pytest.mark.parametrize("room", [2, 8, 16])
def test_labels_are_distinct_and_the_key_has_the_rest(names, room):
    found = ClassNames.of(confusion(names), lambda label: len(label) <= room)
    assert len(set(found.labels.values())) == len(names) and max(map(len, found.labels.values())) <= room
    assert all(name in found.labels[at] or (f"#{at}", name) in found.key() for at, name in enumerate(names))


@pytest.mark.parametrize("names", [LONG, CJK[:2], CJK[2:]])
def test_two_classes_never_look_the_same_in_a_picture(names):
    def sheet(index):
        rows = [{"label": "target", "cells": [{"text": names[index], "classes": [index]}]}]
        return raster.draw({"kind": "sheet", "note": "", "rows": rows, "classes": [*enumerate(names)]}).tobytes()

    assert sheet(0) != sheet(1)
    assert all(name in json.dumps(raster.undrawn([confusion(names)]), ensure_ascii=False) for name in names) == (
        names != LONG
    )


def test_text_that_the_font_lacks_is_not_drawn_as_boxes():
    views = [{"kind": "sheet", "note": "", "rows": [{"label": "", "cells": [{"text": each}]}]} for each in CJK[:2]]
    assert raster.draw(views[0]).tobytes() != raster.draw(views[1]).tobytes()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_on_a_phone_labels_fit_names_are_upright_and_no_marker_covers_a_spike():
    from playwright.sync_api import sync_playwright

    loss = 1e-9 * (1 + 0.01 * np.random.default_rng(0).random(600))
    loss[300] *= 5
    record = diagnose(loss, step=np.arange(600) * 2500)
    ranges = np.array([(1000000.5, 1000000.7), (-1.5e12, 1e12), (-1.25e-9, -1e-9)])
    charts = [{"title": "fit", "series": [series("dots", "tone0", each, each)]} for each in ranges]
    record.sections["samples"] = {"views": [confusion(LONG + CJK), {"kind": "charts", "name": "fit", "charts": charts}]}
    file = Path("report.html").resolve()
    file.write_bytes(page(record).encode())
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        tab = browser.new_page(viewport={"width": 375, "height": 700})
        tab.goto(file.as_uri())
        assert tab.evaluate("document.documentElement.scrollWidth") == 375
        for plot in tab.locator(".plot").all():
            up, along = ([each.bounding_box() for each in plot.locator(kind).all()] for kind in (".y span", ".x"))
            assert all(box["x"] >= 11 and box["x"] + box["width"] <= 364 for box in up + along)
            assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(along))
        rows = tab.locator(".confusion th[scope=row]").all()
        assert len({row.inner_text() for row in rows}) == 6
        assert tab.evaluate(
            "[...document.querySelectorAll('.confusion th, .confusion th *')].every(each => each.scrollWidth <= "
            "each.clientWidth && getComputedStyle(each).writingMode == 'horizontal-tb')"
        )
        flag, lines = (tab.locator(f"#curve-0 {part}").first.bounding_box() for part in (".flag", "svg"))
        assert flag["y"] + flag["height"] <= lines["y"] and not tab.locator("svg ~ .band, svg ~ .best").count()
