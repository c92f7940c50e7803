"""Small Lightning programs: some carry one silent fault, the rest are healthy however they look.

    module, train, val = case.build()
    L.Trainer(**case.trainer).fit(module, train, val)

A faulty case is caught when any code in `expect` is reported. Codes in `allow` are true side effects of
the fault; every other code is a false alarm. A healthy case has no `expect` and must stay silent.

For a faulty case, `case.build(bug=False)` is the same program with the fault repaired. It is a control
for the codes in `expect` only: it may, for instance, converge and flatten out before it ends.
"""

from tests.zoo import curve_faults, data_faults, healthy, model_faults
from tests.zoo.case import CASES

__all__ = ["CASES", "curve_faults", "data_faults", "healthy", "model_faults"]
