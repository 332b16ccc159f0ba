"""Bounds on what all requests hold together, which one tenant cannot use up for the others."""

from collections import Counter
from collections.abc import Mapping
from typing import Self

from kvrelay_gateway.errors import ApiError


def fits(held: Mapping[str, int], tenant: str, more: int, limit: int) -> bool:
    """Any tenant may take what is left of `limit`, and past that, an even share of it.

    So with k tenants at work, the total stays within `limit` times 1 + ln k.
    """
    if sum(held.values()) + more <= limit:
        return True
    return held.get(tenant, 0) + more <= -(-limit // (len(held) + (tenant not in held)))


class Budget:
    """It belongs to the event loop."""

    def __init__(self, limit: int, problem: str, always_allowed: int = 0) -> None:
        """A hold of up to `always_allowed` is never refused, so that small requests get through."""
        self.held: Counter[str] = Counter()  # by tenant
        self._limit, self._problem, self.always_allowed = limit, problem, always_allowed

    def hold(self, tenant: str, size: int = 0) -> "Hold":
        hold = Hold(self, tenant)
        hold.resize(size)
        return hold

    def check(self, tenant: str, more: int) -> None:
        if not fits(self.held, tenant, more, self._limit):
            raise ApiError(429, f"the server is full: {self._problem}", code="queue_full")

    def add(self, tenant: str, amount: int) -> None:
        if total := self.held.pop(tenant, 0) + amount:
            self.held[tenant] = total


class Hold:
    """It is one request's part of a budget, which it gives back on leaving."""

    def __init__(self, budget: Budget, tenant: str) -> None:
        self.size = 0
        self._budget, self._tenant = budget, tenant

    def resize(self, size: int) -> None:
        """Raises a 429 if it cannot grow that far."""
        if size == self.size:
            return
        if size > max(self.size, self._budget.always_allowed):
            self._budget.check(self._tenant, size - self.size)
        self._budget.add(self._tenant, size - self.size)
        self.size = size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)
