"""The steps of a repair, in order. Each looks at what is stored, so any may be run again."""

import asyncio
import os
from contextlib import AsyncExitStack

from msgspec.structs import replace

from qim_store._base.errors import CorruptEntry
from qim_store._formats.cursors import SECRET_BYTES, SECRET_FACT
from qim_store._messenger import backends
from qim_store._messenger.options import Settings
from qim_store._rules.retention import KEEP_ALL, OPTIONS_FACT, STORED_OPTIONS, RetentionOptions
from qim_store._tools.audit.rules import Defect, DefectKind
from qim_store._tools.repair import lists, mailboxes, outbox, parts, positions, sequences
from qim_store._tools.repair.job import SCHEMA, Job, Report
from qim_store._tools.scratch import scratch
from qim_store._write import jobs, lags
from qim_store._write.pipeline import Pipeline
from qim_store.contracts import ShardRegistry, unbroken

_ROUNDS_MAX = 3  # emptying a mailbox removes evidence, so the next audit may judge others anew


async def repair(settings: Settings, *, wiped: bool = False, rebase: bool = False) -> Report:
    """With `wiped`, a main store or a log that is missing is created.

    With `rebase`, every cursor is rebased even if no loss is found.
    """
    settings = backends.keeping_everything(settings, create=False)
    async with AsyncExitStack() as cleanup:
        stores = await parts.open_alone(settings, cleanup, wiped=wiped)
        job = Job(stores, settings.backend.now_ms, cleanup.enter_context(scratch(SCHEMA)))
        with unbroken():
            if rebase or await stores.registry.fact(SECRET_FACT) is None:  # it was wiped
                await job.rebase()
            await positions.fit_logs(job)
        # It signs no cursor, and with no housekeeping it trims nothing.
        pipeline = Pipeline(
            stores,
            secret=os.urandom(SECRET_BYTES),
            time=settings.time,
            options=RetentionOptions(KEEP_ALL),
        )
        cleanup.push_async_callback(pipeline.close)
        pipeline.specialize(jobs.KINDS - {jobs.HOUSEKEEPING})
        # Some stores fix an entry's lifetime as they write it, so the backlog needs the real one.
        settings.backend.mailbox_retention_ms = await _stored_retention_ms(stores.registry)
        await pipeline.start_workers()
        with unbroken():
            await _deliver_backlog(pipeline)
            settings.backend.mailbox_retention_ms = None  # the audit must see all that is stored
            await _mend(job, pipeline)
        return job.report


async def _stored_retention_ms(registry: ShardRegistry) -> int | None:
    stored = await registry.fact(OPTIONS_FACT)
    return RetentionOptions(
        STORED_OPTIONS.one(stored).values if stored else {}
    ).mailbox_retention_ms


async def _deliver_backlog(pipeline: Pipeline) -> None:
    await pipeline.settle()
    while (await lags.with_lags(pipeline.stats(), pipeline.stores)).lag.get(jobs.ARCHIVER):
        pipeline.health.check_jobs(
            jobs.of_outbox(jobs.ARCHIVER, pipeline.stores.log.outbox_partitions)
        )
        await asyncio.sleep(lags.POLL_S)


async def _mend(job: Job, pipeline: Pipeline) -> None:
    report = job.report
    report.found = last = await mailboxes.audit(job)
    for _ in range(_ROUNDS_MAX):
        if not await mailboxes.empty_wrong(job, pipeline.settle):
            break
        last = await mailboxes.audit(job)
    try:
        await outbox.drop_lost(job)
        await lists.mend(job)
        await sequences.raise_heads(job)
    except CorruptEntry as error:
        job.damage.add(Defect(DefectKind.DAMAGE, f"the repair could not go on: {error}"))
    if report.sequences or report.lost_conversations:
        last = await mailboxes.audit(job)
    defects, examples = last.defects + job.damage.defects, last.examples + job.damage.examples
    report.left = replace(last, defects=defects, examples=examples)
