"""Takes clients' writes to a writer, in batches."""

import asyncio
import time
from collections.abc import Collection, Sequence

from qim_servers._cluster import rpc
from qim_servers._cluster.peers import Peers
from qim_servers._tasks import Tasks, expected
from qim_servers._wire import payloads
from qim_servers._wire import qim_pb2 as pb
from qim_servers._writer.calls import Answer, Call, Reply, refusal
from qim_servers._writer.writer import Writer
from qim_store import OutcomeUnknown, Overloaded, Unavailable
from qim_store._model.constants import MIB
from qim_store._pipeline.sharing import first_choice

_DEADLINE_S = 5.0
_CLOCK_GRAIN_S = 0.01
_WAITING_MAX_BYTES = 256 * MIB
_CALL_OVERHEAD_BYTES = 2_048
_LARGE_REPLY_COST_BYTES = 64 << 10  # so that a lot's replies, of up to 1 MiB each, fit in a frame

_Job = tuple[Call, Answer]


class Writes:
    """Any writer can serve any call. One conversation goes to one, so that writers seldom race."""

    def __init__(self, identity: bytes, own: Writer | None, peers: Peers, work: Tasks) -> None:
        self._identity = identity
        self._own = own
        self._peers = peers
        self._work = work
        self._gathered: list[_Job] = []
        self._waiting_bytes = 0

    def submit(self, call: Call, answer: Answer) -> None:
        if self._waiting_bytes > _WAITING_MAX_BYTES:
            raise Overloaded("too many writes are waiting at this gateway; try again")
        self._waiting_bytes += call.size + _CALL_OVERHEAD_BYTES
        if not self._gathered:
            self._work.spawn(self._send_gathered())
        self._gathered.append((call, answer))

    async def _send_gathered(self) -> None:
        jobs, self._gathered = self._gathered, []
        await self._route(jobs, (), in_doubt=False)

    async def _route(self, jobs: list[_Job], failed: Collection[bytes], *, in_doubt: bool) -> None:
        writers = [name for name in self._peers.writers() if name not in failed]
        if self._own is not None:
            writers.append(self._identity)
        if not writers:
            nobody = refusal(Unavailable("no writer can be reached; try again"))
            return self._answer(jobs, [nobody] * len(jobs), in_doubt=in_doubt)
        chosen = {writers[0]: jobs}
        if len(writers) > 1:
            chosen = {}
            for job in jobs:
                chosen.setdefault(first_choice(job[0].affinity, writers), []).append(job)
        work = [
            self._execute(writer, lot, failed, in_doubt=in_doubt)
            for writer, own in chosen.items()
            for lot in ([own] if writer == self._identity else rpc.lots(own, _weight))
        ]
        await (work[0] if len(work) == 1 else asyncio.gather(*work))
        return None

    async def _execute(
        self, name: bytes, jobs: list[_Job], failed: Collection[bytes], *, in_doubt: bool
    ) -> None:
        calls, not_after_s = [call for call, _ in jobs], time.monotonic() + _DEADLINE_S
        try:
            if self._own is not None and name == self._identity:
                replies = await self._own.execute(calls)
            elif (link := self._peers.links.get(name)) is not None:
                replies = await link.execute(calls, not_after_s)
            else:
                raise Unavailable("its link has ended")
        except Unavailable:
            await self._route(jobs, [*failed, name], in_doubt=in_doubt)
        except OutcomeUnknown:
            # A writer that is only stalled may still do these, until their deadline.
            held = [job for job in jobs if job[0].could_undo]
            rest = [job for job in jobs if not job[0].could_undo]
            await asyncio.gather(
                self._fall_back(rest, [*failed, name], 0),
                self._fall_back(held, [*failed, name], not_after_s - time.monotonic()),
            )
        except Exception as error:
            self._answer(jobs, [refusal(expected(error))] * len(jobs), in_doubt=in_doubt)
        else:
            self._answer(jobs, replies, in_doubt=in_doubt)

    async def _fall_back(self, jobs: list[_Job], failed: Collection[bytes], wait_s: float) -> None:
        if jobs:
            await asyncio.sleep(wait_s + _CLOCK_GRAIN_S if wait_s > 0 else 0)
        once = [job for job in jobs if not job[0].is_repeatable]
        self._answer(once, [_DOUBT] * len(once), in_doubt=False)
        if again := [job for job in jobs if job[0].is_repeatable]:
            await self._route(again, failed, in_doubt=True)

    def _answer(self, jobs: Sequence[_Job], replies: Sequence[Reply], *, in_doubt: bool) -> None:
        for (call, answer), reply in zip(jobs, replies, strict=True):
            self._waiting_bytes -= call.size + _CALL_OVERHEAD_BYTES
            # "Nothing was done" would be untrue if an earlier writer had done it.
            if in_doubt and reply[0] == pb.ERROR and payloads.parse(pb.Error, reply[1]).retryable:
                reply = _DOUBT
            answer(*reply)


def _weight(job: _Job) -> int:
    call = job[0]
    return call.size + _LARGE_REPLY_COST_BYTES * (call.opcode in (pb.ROOM_JOIN, pb.EDIT_MESSAGE))


_DOUBT = refusal(OutcomeUnknown("a writer was lost during this request, which it may have done"))
