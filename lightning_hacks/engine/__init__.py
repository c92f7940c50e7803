"""Drives the callbacks of one Trainer: the clock, the ranks, and where the record goes.

The callbacks serve both of Lightning's import paths, so both are imported. Each import points Lightning's messages at
its own logger, which would undo a user's `getLogger("lightning.pytorch").setLevel(...)`, so the user's one is put back.
"""

import logging
import sys
from importlib import import_module

from lightning_utilities.core import rank_zero

_PATHS = ("lightning.pytorch", "pytorch_lightning")
_users_path = next((path for path in _PATHS if path in sys.modules), _PATHS[0])
for _path in _PATHS:
    import_module(_path)
rank_zero.log = logging.getLogger(f"{_users_path}.utilities.rank_zero")
