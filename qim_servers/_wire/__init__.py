"""The wire protocol: frames, payloads and errors. Nothing here does I/O."""
