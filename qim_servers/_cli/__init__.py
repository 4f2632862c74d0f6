"""The `qim` command. Each subcommand is a module or package here, listed in `app`."""

from qim_servers._cli.app import main

__all__ = ["main"]
