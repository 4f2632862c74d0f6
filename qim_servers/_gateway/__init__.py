"""The gateway role: clients' connections."""
