"""Makes every Python that has this folder on its path load the sanitized core."""

import os
import sys
from importlib.util import spec_from_file_location


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "qim_store._native._core":
            return spec_from_file_location(name, os.environ["QIM_SANITIZED_CORE"])
        return None


sys.meta_path.insert(0, _Finder)
