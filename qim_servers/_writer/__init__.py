"""The writer role: every request that changes something."""
