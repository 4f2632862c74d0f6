"""Puts a stopped store back in order after one of its parts has lost writes.

History is taken to be right. `phases` runs the steps: `parts` replaces a part that was wiped,
`positions` fits the logs and their readers together, `mailboxes` empties those that the audit finds
wrong, `outbox` takes lost events out of the feeds, `lists` fills users' conversation lists, and
`sequences` puts new messages above users' positions. `job` holds what the steps share.

No event is delivered late, since it would come after newer ones of its conversation. Instead every
cursor is rebased, and clients rebuild from their lists and from history.
"""
