"""Frames over TCP, TLS and WebSocket, for the servers and their clients alike."""
