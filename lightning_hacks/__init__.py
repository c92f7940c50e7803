"""PyTorch Lightning callbacks that read over your shoulder.

Names load on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_hacks.findings import Finding as Finding
    from lightning_hacks.findings import FindingError as FindingError
    from lightning_hacks.record import load_report as load_report

_HOMES = {
    "BadStepGuard": "callbacks.bad_step_guard",
    "BatchInspector": "callbacks.batch_inspector",
    "DataAudit": "callbacks.data_audit",
    "EarlyStopping": "callbacks.early_stopping",
    "Finding": "findings",
    "FindingError": "findings",
    "GapAnalysis": "callbacks.gap_analysis",
    "Hacks": "callbacks.hacks",
    "LayerMonitor": "callbacks.layer_monitor",
    "LossMonitor": "callbacks.loss_monitor",
    "ModelProbe": "callbacks.model_probe",
    "SampleLogger": "callbacks.sample_logger",
    "StopRule": "stop_rule",
    "TransferMonitor": "callbacks.transfer_monitor",
    "analyze_gaps": "rules.gaps",
    "annotator_error": "rules.human",
    "diagnose": "diagnosis",
    "inspect_data": "inspection",
    "load_report": "record",
    "overfit_check": "overfit",
    "split_train_dev": "splits",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        from lightning_hacks.findings import unknown

        raise AttributeError(unknown(f"name in {__name__}:", name, _HOMES))
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
