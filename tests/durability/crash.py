"""Stops a store before each of its changes to the disk, and checks what recovery makes of that.

One life of a process runs the workload while an image is taken at every change. Each image then
starts a life of its own, after a power cut or a plain kill, and some of those are stopped in turn.
A life is named by its seed and the points that led to it, and that name repeats it.
"""

from collections import Counter
from random import Random
from typing import NamedTuple

from tests.durability.audit import Audit
from tests.durability.disk import CHANGES, SimDisk
from tests.durability.ledger import USERS, Ledger
from tests.durability.media import BLANK, power_cut
from tests.durability.setups import Setup
from tests.durability.simulation import simulate
from tests.durability.workload import Workload

PHASES = ("first open", "commit", "flush", "compaction", "payload sweep", "close", "recovery")
_BACKGROUND = {"flush": "flush", "_compact": "compaction", "_sweep": "payload sweep"}
_ROUNDS = 8
_DEPTH_MAX = 3


class Point(NamedTuple):
    phase: str
    operation: str
    path: str
    image: tuple
    ledger: Ledger


class CrashFailure(AssertionError):
    pass


class Life:
    """`sabotage(operation, path)` may answer as a disk's hook does, to test the rig itself."""

    def __init__(self, name, setup, image, ledger, sabotage=None):
        self.points = []
        self._rng = Random(f"life {name}")
        self._setup = setup
        self._ledger = ledger.copy()
        self._sabotage = sabotage
        self._stage = "first open" if image is BLANK else "recovery"
        self._disk = SimDisk(image, name)
        self._disk.hook = self._before

    def run(self, rounds):
        simulate(self._disk, self._main(rounds))
        return self.points

    async def _main(self, rounds):
        ledger, rng = self._ledger, self._rng
        im = await self._setup.open(ledger)
        workload = Workload(im, self._setup, ledger, rng)
        await workload.poll(rng.choice(USERS))  # a client that doesn't wait for delivery to settle
        in_doubt = await Audit(im, self._setup, ledger).run([rng.choice(USERS)])
        self._stage = "commit"
        for name, sends in in_doubt.items():
            if sends:
                await workload.retry(name, sends)
        chat = rng.choice(list(ledger.chats.values()))
        if chat.messages:
            await workload.retry(chat.id, [rng.choice(list(chat.messages.values())).send])
        if rounds:
            await workload.run(rounds)
            await Audit(im, self._setup, ledger).run()
            self._stage = "close"
            await im.close()
            assert not self._disk.open_files, "closing left files open"
        self._note("exit", "")

    def _before(self, operation, path):
        if operation in CHANGES:
            self._note(operation, path)
        return self._sabotage and self._sabotage(operation, path)

    def _note(self, operation, path):
        phase, running = self._stage, self._disk.scheduler.running
        if phase == "commit" and running:
            phase = _BACKGROUND.get(running[-1][1], phase)
        self.points.append(Point(phase, operation, path, self._disk.image(), self._ledger.copy()))


class Explorer:
    def __init__(self, seed, sabotage=None):
        self.seed = seed
        self.setup = Setup.of(seed)
        self.phases = Counter()
        self.stops = Counter()
        self._sabotage = sabotage

    def explore(self, stride=1):
        """Check the first life's points, or every so many of them, and some that follow each."""
        points = self.live((), None)
        for index in range(self.seed % stride, len(points), stride):
            self._descend((), points, index)
        return self

    def explore_opening(self, tries):
        """Kill the first open at each point, then cut power at each point of the next open."""
        for first, point in enumerate(self.live((), None)):
            if point.phase != "first open":
                break
            route = (f"{first}k",)
            for second, later in enumerate(self.live(route, point)):
                for attempt in range(tries):
                    self.live((*route, f"{second}c{attempt}"), later)
                if later.operation == "rename":  # from here on it is like any other recovery
                    break
        return self

    def repeat(self, route):
        points = self.live((), None)
        for depth, step in enumerate(route):
            index = int(step.replace("k", "c").partition("c")[0])
            points = self.live(route[: depth + 1], points[index])

    def live(self, route, point):
        """A step of a route is a point's index, then k for a kill or c for a cut."""
        name = f"{self.seed} {'/'.join(route)}"
        rng = Random(f"stop {name}")
        image, ledger, rounds = BLANK, Ledger(), _ROUNDS
        if point is not None:
            killed = "k" in route[-1]
            image = point.image if killed else power_cut(point.image, rng)
            ledger, rounds = point.ledger, int(rng.random() < 0.08)
            self.phases[point.phase] += 1
            self.stops["kill" if killed else "power cut"] += 1
            self.stops["after an earlier stop"] += len(route) > 1
        try:
            return Life(name, self.setup, image, ledger, self._sabotage).run(rounds)
        except Exception as error:
            where = f"before {point.operation} {point.path} in {point.phase}" if point else "never"
            raise CrashFailure(
                f"seed {self.seed}, stopped {where}: {error!r}\n{self.setup}\nRepeat it with: "
                f"python -m tests.durability.torture --seed {self.seed} --route '{'/'.join(route)}'"
            ) from error

    def _descend(self, route, points, index):
        rng = Random(f"descend {self.seed} {route} {index}")
        # A first point always gets its power cut, and now and then a kill as well.
        killing = rng.random() < 0.12
        for stop in ("k" if killing else "c") if route else ("ck" if killing else "c"):
            onward = (*route, f"{index}{stop}")
            later = self.live(onward, points[index])
            # A kill loses nothing by itself: it is the next power cut that shows what it left.
            if len(onward) < _DEPTH_MAX and (stop == "k" or rng.random() < 0.2):
                last = len(later) - 1
                self._descend(onward, later, last if rng.random() < 0.2 else rng.randint(0, last))
