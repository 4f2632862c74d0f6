"""Webhooks: moderation before a send, a notice after it, and pushes for those who are offline."""
