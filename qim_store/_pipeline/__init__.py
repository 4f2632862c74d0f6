"""The stages between a send and a mailbox, written once against the contracts."""
