"""The private names of Lightning's loggers, each pinned in `test_trackers.py`. `watch/compat.py` needs torch."""

from typing import Any


def has_run(logger: Any) -> bool:
    """Whether a `WandbLogger` or `MLFlowLogger` has its run. Asking through `experiment` would start one."""
    return any(vars(logger).get(name) is not None for name in ("_experiment", "_run_id"))


def prefixed(logger: Any, key: str) -> str:
    """`key` under the logger's `prefix`, as its own `log_metrics` would put it."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}{key}" if logger._prefix else key
