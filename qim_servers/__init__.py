"""The programs built on qim-store."""
