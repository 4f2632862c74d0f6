"""Keeps each connection's writes in order while their verdicts are awaited.

Every verdict is asked for on arrival, and calls leave from the front. Connections never wait for
each other here, and a call joins a writer's batch only once it has been let through.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable

from qim_servers.hooks.moderator import MODERATED, Moderator
from qim_servers.tasks import Tasks, expected
from qim_servers.wire import qim_pb2 as pb
from qim_servers.writer.calls import Call, refusal
from qim_store import Overloaded, QimError
from qim_store._model.constants import KIB, MIB

_HELD_MAX_BYTES = 128 * MIB
_CALL_OVERHEAD_BYTES = 4 * KIB
# A writer keeps a batch's order only within each of these kinds.
_GO_TOGETHER = {pb.SEND_MESSAGE, pb.ROOM_SEND, pb.MARK_READ}

Answer = Callable[[int, bytes], None]


class _Line:
    def __init__(self) -> None:
        self.waiting: deque[tuple[Call, Answer, asyncio.Future[QimError | None] | None]] = deque()
        self.last_opcode = 0
        self.unanswered = 0  # of those that have left
        self.all_answered = asyncio.Event()
        self.all_answered.set()


class Lines:
    """`forward` takes a call to a writer."""

    def __init__(
        self, moderator: Moderator, forward: Callable[[Call, Answer], None], work: Tasks
    ) -> None:
        self._moderator = moderator
        self._forward = forward
        self._work = work
        self._lines: dict[Hashable, _Line] = {}
        self._held_bytes = 0

    def submit(self, connection: Hashable, call: Call, answer: Answer) -> None:
        line = self._lines.get(connection)
        if line is None and call.opcode not in MODERATED:
            self._forward(call, answer)
            return
        if self._held_bytes > _HELD_MAX_BYTES:
            raise Overloaded("too many writes are waiting for moderation; try again")
        verdict = None
        if call.opcode in MODERATED:
            verdict = asyncio.get_running_loop().create_future()
            self._work.spawn(self._judge(call, verdict))
        if line is None:
            line = self._lines[connection] = _Line()
            self._work.spawn(self._serve(connection, line))
        line.waiting.append((call, answer, verdict))
        self._held_bytes += call.size + _CALL_OVERHEAD_BYTES

    async def _judge(self, call: Call, verdict: asyncio.Future[QimError | None]) -> None:
        try:
            objection = await self._moderator.objection(call)
        except Exception as error:  # never the policy, or a crafted message could get past
            objection = expected(error)
        if not verdict.cancelled():
            verdict.set_result(objection)

    async def _serve(self, connection: Hashable, line: _Line) -> None:
        while line.waiting:
            call, answer, verdict = line.waiting.popleft()
            try:
                if verdict is not None and (objection := await verdict) is not None:
                    await line.all_answered.wait()  # one of those may be this one's first try
                    if (retry := await self._moderator.as_retry(call)) is None:
                        raise objection
                    call = retry
                elif call.opcode != line.last_opcode or call.opcode not in _GO_TOGETHER:
                    await line.all_answered.wait()
                self._release(line, call, answer)
            except Exception as error:
                answer(*refusal(expected(error)))
            self._held_bytes -= call.size + _CALL_OVERHEAD_BYTES
        del self._lines[connection]

    def _release(self, line: _Line, call: Call, answer: Answer) -> None:
        def answered(opcode: int, payload: bytes) -> None:
            line.unanswered -= 1
            if not line.unanswered:
                line.all_answered.set()
            answer(opcode, payload)

        self._forward(call, answered)
        line.last_opcode = call.opcode
        line.unanswered += 1
        line.all_answered.clear()
