"""Commands that audit and repair any store, and maintain lsm:// files and Redis instances."""

import asyncio
import json
import os
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer
from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

from qim_cli import terminal
from qim_cli.options import (
    Archive,
    Blobs,
    Json,
    Keys,
    Log,
    Messages,
    ResultJson,
    Store,
    settings_of,
)
from qim_store import Conflict
from qim_store._base.text import counted
from qim_store._tools.audit.rules import GRACE_MS, Report
from qim_store._tools.reporting import CommandError, printable
from qim_store.contracts import StoreUrl
from qim_store.lsm import _backend, _tools

if TYPE_CHECKING:
    from qim_store._tools.repair import job

_GRACE_MAX_S = 365 * 86_400

LsmStore = Annotated[str, typer.Argument(metavar="STORE", help="An lsm:// URL, or its directory.")]
Url = Annotated[str, typer.Argument(metavar="URL", help="The store, with its instances.")]


def _seconds(value: float) -> float:
    if not 0 <= value <= _GRACE_MAX_S:
        raise typer.BadParameter(f"it must be from 0 to {_GRACE_MAX_S:,}")
    return value


def audit(
    store: Store,
    log: Log = None,
    messages: Messages = None,
    archive: Archive = None,
    blobs: Blobs = None,
    keys: Keys = None,
    grace_secs: Annotated[
        float, typer.Option(callback=_seconds, help="Work that has waited longer is stuck.")
    ] = GRACE_MS / 1000,
    as_json: Json = False,
) -> None:
    """Check that every message reached its members, and that nothing is orphaned or stuck."""
    from qim_store._tools.audit.passes import open_and_audit  # late, since it needs sqlite3

    settings = settings_of(store, log, messages, archive, blobs, keys)
    report = asyncio.run(open_and_audit(settings, round(grace_secs * 1000)))
    terminal.report(report.to_dict(), lambda: _show_audit(report), as_json)


def _show_audit(report: Report) -> None:
    print(
        f"Read {counted(report.messages, 'message')} in "
        f"{counted(report.conversations, 'conversation')}, and "
        f"{counted(report.entries, 'entry', 'entries')} in "
        f"{counted(report.mailboxes, 'mailbox', 'mailboxes')}."
    )
    if report.files:
        print(f"Checked {counted(report.files, 'attachment')}.")
    if report.pending:
        print(f"Events still on their way: {report.pending:,}.")
    if report.trimmed:
        print(f"Entries trimmed: {report.trimmed:,} ({report.presumed_trimmed:,} presumed so).")
    _show_defects(report)
    print("No defects." if report.ok else f"\nDefects: {report.defects.total():,}.")


def _show_defects(report: Report) -> None:
    for kind, count in report.defects.items():
        print(f"\n{kind}: {count:,}")
        for example in (defect.to_dict() for defect in report.examples if defect.kind is kind):
            detail, _ = example.pop("detail"), example.pop("kind")
            where = [f"{name}={value}" for name, value in example.items() if value is not None]
            print(" ", *where, printable(detail))


def repair(
    store: Store,
    log: Log = None,
    messages: Messages = None,
    archive: Archive = None,
    blobs: Blobs = None,
    keys: Keys = None,
    wiped: Annotated[
        bool, typer.Option("--wiped", help="Start the main store or the log anew, if it is gone.")
    ] = False,
    rebase: Annotated[
        bool, typer.Option("--rebase", help="Rebase every cursor, even if no loss is found.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make a stopped store's mailboxes and lists agree with its history, after a loss."""
    from qim_store._tools.repair import phases  # late, since it needs sqlite3

    settings = settings_of(store, log, messages, archive, blobs, keys)
    report = asyncio.run(phases.repair(settings, wiped=wiped, rebase=rebase))
    terminal.report(report.to_dict(), lambda: _show_repair(report), as_json)


def _show_repair(report: "job.Report") -> None:
    if report.mailboxes:
        print("The audit found:")
        _show_defects(report.found)
        print()
    for what, count in (
        ("Shards whose log did not fit their mailboxes", report.shards),
        ("Mailboxes emptied, since they disagreed with history", report.mailboxes),
        ("Conversations put back in users' lists", report.listed),
        ("Conversations that history has lost, which count as deleted", report.lost_conversations),
        ("Events that history has lost, which the feeds now omit", report.lost_events),
        ("Conversations whose sequences were behind their users' positions", report.sequences),
    ):
        if count:
            print(f"{what}: {count:,}.")
    print("Every cursor is rebased." if report.rebased else "Nothing needed mending.")
    _show_defects(report.left)
    left = report.left.defects.total()
    print(f"\nDefects that a repair can't mend: {left:,}." if left else "The audit is clean.")


def check(store: LsmStore, as_json: ResultJson = False) -> None:
    """Verify every file of a store, and name each that is damaged. The store may be in use."""
    directory = _tools.directory_at(store)
    with terminal.bar("Checking, in kB", 1000) as progress:
        damage = [str(error) for error in _tools.check(directory, progress)]
    text = "\n".join(map(printable, damage or [f"{directory.path} is intact"]))
    terminal.report({"ok": not damage, "damage": damage}, lambda: print(text), as_json)


def stats(store: LsmStore, as_json: ResultJson = False) -> None:
    """Show what a store holds, and the space that it takes. The store may be in use."""
    found = _tools.stats(_tools.directory_at(store))
    if as_json:
        print(json.dumps(found))
        return
    state = "closed cleanly" if found["closed_cleanly"] else "in use, or not closed"
    print(f"{printable(found['path'])}: {state}")
    print(f"format {found['format']}, shards {found['shards']}")
    print(f"{found['flushed_mailbox_entries']:,} mailbox entries in runs")
    headings = ("Runs", "Rows", "Rows in the log", "Size")
    table = Table("Tree", *(Column(name, justify="right") for name in headings), box=box.SIMPLE)
    for name, tree in found["trees"].items():
        counts = (f"{tree[field]:,}" for field in ("runs", "rows", "unflushed_rows"))
        table.add_row(name, *counts, decimal(tree["bytes"]))
    table.add_row("write-ahead log", "", "", "", decimal(found["log_bytes"]), end_section=True)
    table.add_row("all", "", "", "", decimal(found["bytes"]))
    terminal.console().print(table)


def backup(
    store: LsmStore,
    destination: Annotated[str, typer.Argument(metavar="BACKUP", help="A new directory.")],
) -> None:
    """Make a verified copy of a store. The store may be in use."""
    _copy("Backing up", store, destination, overwrite=False)


def restore(
    source: Annotated[str, typer.Argument(metavar="BACKUP", help="What `qim backup` wrote.")],
    store: LsmStore,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the store that is there.")
    ] = False,
) -> None:
    """Turn a backup into a store. The backup is left as it is."""
    try:
        _copy("Restoring", source, store, overwrite=force)
    except Conflict as error:
        raise CommandError(f"{error}{'' if force else ', or pass --force'}") from error


def _copy(title: str, source: str, destination: str, *, overwrite: bool) -> None:
    target = _tools.directory_at(destination)
    with (
        _tools.whole_snapshot(_tools.directory_at(source)) as snapshot,
        terminal.bar(f"{title}, in kB", 1000) as bar,
    ):
        _tools.copy(snapshot, target, bar, overwrite=overwrite)
    print(printable(f"Copied {snapshot.directory.path} to {target.path}"))


def rebalance(
    store: Url,
    wanted: Annotated[
        str, typer.Argument(metavar="NEW_URL", help="The same, with the instances to end on.")
    ],
) -> None:
    """Add or remove Redis instances of a stopped store. If it is cut short, run it again."""
    urls = _redis_url(store), _redis_url(wanted)
    from qim_store.redis_lua import _rebalance  # imported late, because it needs an extra

    with terminal.bar("Moving keys") as progress:
        moved = asyncio.run(_rebalance.rebalance(*urls, progress))
    if moved.keys:
        print(f"Moved {moved.keys:,} of {moved.of_keys:,} keys ({moved.keys / moved.of_keys:.0%}).")
    print("Done. Open the store with the new URL.")


def accept_loss(store: Url) -> None:
    """Put a store back in service after its lsm:// log or a Redis instance has lost writes."""
    if "://" not in store or StoreUrl.parse(store).scheme == "lsm":
        url = StoreUrl.parse(f"lsm://{quote(os.fsencode(_tools.directory_at(store).path))}")
        accepting, intact = _backend.accept_loss(url), "The log has lost no writes"
    else:
        url = _redis_url(store, "an lsm://, redis:// or rediss://")
        from qim_store.redis_lua import _tools as redis_tools

        accepting, intact = redis_tools.accept_loss(url), "No instance has lost writes"
    if asyncio.run(accepting):
        print("The store opens again. Every cursor is rebased, and what was lost stays lost.")
        print("Run `qim repair` next, to make its mailboxes and lists agree with its history.")
    else:
        print(f"{intact}, and nothing was changed.")


def _redis_url(text: str, taken: str = "a redis:// or rediss://") -> StoreUrl:
    url = StoreUrl.parse(text)
    if url.scheme not in ("redis", "rediss"):
        raise CommandError(f"this command takes {taken} URL, not {url.scheme}://")
    return url
