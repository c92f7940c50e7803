"""A record as one self-contained page."""

from html import escape

from lightning_hacks.record import Record
from lightning_hacks.render import terminal


def page(record: Record) -> str:
    parts = [terminal.remark(cause, effects) for cause, effects in record.causes()] + [terminal.summary(record)]
    return '<!doctype html><meta charset="utf-8">' + "".join(f"<pre>{escape(terminal.as_text(p))}</pre>" for p in parts)
