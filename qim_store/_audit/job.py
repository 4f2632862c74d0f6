"""What the parts of one audit share."""

from collections.abc import Callable

from msgspec import Struct

from qim_store._audit.report import Report
from qim_store._audit.spill import Spill
from qim_store._pipeline.rosters import Rosters
from qim_store._pipeline.stores import Stores


class Audit(Struct, frozen=True):
    stores: Stores
    now_ms: Callable[[], int]
    spill: Spill
    rosters: Rosters
    report: Report
    live_epoch: int
