"""The object that `open` returns, and its blocking twin."""
