"""Virtual time, and stand-ins for the engine's threads, so that a seed fixes every interleaving."""

import asyncio

from qim_store.lsm._disk import Workers

_TIME_LIMIT_S = 600
_TURN_LIMIT = 500_000
_DELAYS_S = (0, 0, 0.0001, 0.0003, 0.001, 0.004)
_OVERTAKING_ODDS = 0.1


class Hang(AssertionError):
    pass


class VirtualLoop(asyncio.BaseEventLoop):
    """It is its own selector: where a real loop would sleep, this one moves its clock."""

    def __init__(self):
        super().__init__()
        self._selector = self
        self._now = 0.0
        self._turns = 0

    def time(self):
        return self._now

    def select(self, timeout):
        self._turns += 1
        if timeout is None or self._now > _TIME_LIMIT_S or self._turns > _TURN_LIMIT:
            waiting = sorted(task.get_coro().__qualname__ for task in asyncio.all_tasks(self))
            self._now, self._turns = 0.0, 0  # leaves room to cancel them
            raise Hang(f"these tasks never finished: {waiting}")
        self._now += timeout
        return ()

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class Scheduler:
    def __init__(self, rng):
        self.rng = rng
        self.running = []  # for each job under way, innermost last: (its pool, who asked for it)
        self._pools = []

    def pool(self, name, count):
        self._pools.append(pool := _Pool(self, name, count))
        return pool

    def maybe_overtake(self):
        """Between two steps of one job, another thread may get through a job of its own."""
        if self.running and self.rng.random() < _OVERTAKING_ODDS:
            busy = [pool for pool, _ in self.running]
            if others := [pool for pool in self._pools if pool.jobs and pool not in busy]:
                self.rng.choice(others).serve_one()


class _Pool(Workers):
    def __init__(self, scheduler, name, count):
        self.name = name
        self.jobs = []
        self._scheduler = scheduler
        self._count = count
        self._slowness = scheduler.rng.choice((1, 1, 1, 10))  # so that work piles up behind some
        self._stopped = False

    def submit(self, job, done):
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        if not self._stopped:  # real threads that have stopped never answer either
            self.jobs.append((job, done, task and task.get_coro().__name__))
            if delay := self._scheduler.rng.choice(_DELAYS_S):
                loop.call_later(delay * self._slowness, self.serve_one)
            else:
                loop.call_soon(self.serve_one)

    def stop(self):
        self._stopped = True

    def serve_one(self):
        if not self.jobs:
            return
        index = self._scheduler.rng.randrange(min(self._count, len(self.jobs)))
        job, done, asker = self.jobs.pop(index)
        self._scheduler.running.append((self, asker))
        try:
            result, error = job(), None
        except Exception as raised:
            result, error = None, raised
        finally:
            self._scheduler.running.pop()
        asyncio.get_running_loop().call_soon(done, result, error)
