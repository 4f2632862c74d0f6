"""How much each user may ask of one gateway."""

from qim_servers._wire.errors import rate_limited

_LIGHT_FACTOR = 10  # reads, read marks and typing, for each message


class Bucket:
    __slots__ = ("_at_s", "_burst", "_rate", "_tokens")

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._tokens, self._at_s = burst, 0.0

    def take(self, now_s: float) -> float:
        """0 if it had a token, else the seconds until it will."""
        tokens = min(self._burst, self._tokens + (now_s - self._at_s) * self._rate)
        if tokens < 1:
            return (1 - tokens) / self._rate
        self._tokens, self._at_s = tokens - 1, now_s
        return 0

    def is_full(self, now_s: float) -> bool:
        return self._tokens + (now_s - self._at_s) * self._rate >= self._burst


class Allowance:
    """One user's, shared by their devices. It outlives a reconnect."""

    __slots__ = ("_messages", "_rate", "light")

    def __init__(self, rate: float, burst: int) -> None:
        self._rate = rate
        self._messages = Bucket(rate, burst)
        self.light = Bucket(_LIGHT_FACTOR * rate, _LIGHT_FACTOR * burst)

    def spend_message(self, now_s: float) -> None:
        if wait_s := self._messages.take(now_s):
            raise rate_limited(
                f"a user may send {self._rate:g} messages a second; wait, then try again",
                wait_s + 0.001,
            )

    def is_unused(self, now_s: float) -> bool:
        return self._messages.is_full(now_s) and self.light.is_full(now_s)
