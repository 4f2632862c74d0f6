"""The Python fuzzer's entry point. It takes libFuzzer's arguments."""

import sys
import zlib

import atheris

with atheris.instrument_imports(include=["qim_store", "qim_servers", "fuzz"]):
    from fuzz import decoders

# Coverage can't see into msgspec, so all records would look alike, and only one would be kept.
# Each outcome calls a function of its own instead, which counts as an edge.
_OUTCOMES = [atheris.instrument_func(lambda: None) for _ in range(2048)]


def _check(data):
    if outcome := decoders.check(data):
        _OUTCOMES[zlib.crc32(outcome.encode()) % len(_OUTCOMES)]()


if __name__ == "__main__":
    atheris.Setup(sys.argv, _check)
    atheris.Fuzz()
