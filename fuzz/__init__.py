"""Fuzzers, and the sanitizer run. `make fuzz` and `make sanitize` start them."""
