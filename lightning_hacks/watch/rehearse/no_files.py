"""Send to nowhere what rehearsed code prints or writes to disk."""

import builtins
import inspect
import io
import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from lightning_hacks.watch.patches import patched
from lightning_hacks.watch.rehearse.copies import Inert

_CHANGES = ("mkdir", "remove", "unlink", "rmdir", "rename", "replace")
_CACHING = ("importlib", "triton", "numba", "cupy")  # these write caches of their own, and read them back


def without_files(before_write: Callable[[], None]) -> AbstractContextManager[None]:
    """For this thread. `before_write` is called first, and may raise."""

    def opening(real: Any) -> Any:
        def open_nowhere(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if set(mode).isdisjoint("wax+") or isinstance(file, int) or _is_caching():
                return real(file, mode, *args, **kwargs)
            before_write()
            return real(os.devnull, mode.replace("x", "w"), *args, **kwargs)

        return open_nowhere

    def skipping(real: Any) -> Any:
        return lambda *args, **kwargs: real(*args, **kwargs) if _is_caching() else before_write()

    changes = [(os, name, skipping) for name in _CHANGES]
    saving = [(builtins, "open", opening), (io, "open", opening), (torch, "save", skipping)]
    silent = [(owner, name, lambda _: Inert()) for owner, name in ((builtins, "print"), (logging.Logger, "handle"))]
    return patched([*saving, *changes, *silent])


def _is_caching() -> bool:
    frame = inspect.currentframe()
    while frame and not (name := frame.f_globals.get("__name__", "")).startswith(__package__):
        if name.partition(".")[0] in _CACHING:
            return True
        frame = frame.f_back
    return False
