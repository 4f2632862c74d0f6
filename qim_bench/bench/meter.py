"""Times the measured span of a workload, and finds how much memory it took."""

import cProfile
import gc
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from qim_bench.bench.job import Sample


class Meter:
    def __init__(self, profiler: cProfile.Profile | None = None) -> None:
        self._profiler = profiler
        self._baseline_kib = 0
        self._peak_kib = 0
        self._server_kib = 0
        self.seconds = 0.0

    def workload_is_built(self) -> None:
        """Call before opening the contender: the memory in use by now is not counted."""
        gc.freeze()  # so that garbage collection does not charge the workload to the contender
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
        self._baseline_kib = _peak_kib()

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Adds to `seconds`. A profile covers these blocks and nothing else."""
        if self._profiler is not None:
            self._profiler.enable()
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - started
            if self._profiler is not None:
                self._profiler.disable()
        self._peak_kib = _peak_kib()

    @contextmanager
    def unprofiled(self) -> Iterator[None]:
        """For what a workload does between the calls that it times, inside `timing`."""
        if self._profiler is not None:
            self._profiler.disable()
        yield
        if self._profiler is not None:
            self._profiler.enable()

    def add_server(self, pid: int | None) -> None:
        if pid is not None:
            self._server_kib = _high_water_kib(str(pid)) or 0

    @property
    def peak_mib(self) -> float:
        return (max(0, self._peak_kib - self._baseline_kib) + self._server_kib) / 1024

    def sample_of_calls(self, latencies_s: Sequence[float]) -> Sample:
        """The rate is one over the mean latency, so the time between calls does not count."""
        return self.sample(len(latencies_s), latencies_s, sum(latencies_s))

    def sample(
        self, count: int, latencies_s: Sequence[float], seconds: float | None = None
    ) -> Sample:
        seconds = self.seconds if seconds is None else seconds
        p50_s, p99_s = np.quantile(latencies_s, [0.5, 0.99]).tolist()
        return Sample(
            count=count,
            seconds=seconds,
            per_second=count / seconds,
            p50_ms=p50_s * 1e3,
            p99_ms=p99_s * 1e3,
            peak_mib=self.peak_mib,
        )


def _peak_kib() -> int:
    if (peak := _high_water_kib("self")) is not None:
        return peak
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak // 1024 if sys.platform == "darwin" else peak


def _high_water_kib(process: str) -> int | None:
    with suppress(OSError):
        for line in Path("/proc", process, "status").read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1])
    return None
