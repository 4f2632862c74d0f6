"""The programs built on qim-store. Only `qim_servers.client` is meant to be imported."""
