"""What an operator sees of a process, and can ask of it."""
