"""The conformance suite: subclass `Conformance` in a pytest module, and set its `url`."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.contracts", f"{__name__}.messenger")
