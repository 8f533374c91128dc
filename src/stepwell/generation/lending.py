"""Lend each reply a cache: the one that has read the most of its prompt, or a new one if all are in use.

A reply holds its cache only while it computes a token. In between it merely has first claim, so one that is never
finished blocks nothing. If its cache has gone to another reply by the time it goes on, it reads its tokens again.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stepwell.generation.steps import ModelCache
from stepwell.locks import fork_safe_lock

MOST_PAUSED = 8  # replies that keep their caches while nobody is reading them


class Claim:
    """A reply's claim to a cache. It ends when the reply drops it."""

    loan: "_Loan | None" = None


@dataclass(eq=False)
class _Loan:
    cache: ModelCache
    claim: Callable[[], Claim | None]
    is_busy: bool = True


class Lender:
    def __init__(self, make: Callable[[], ModelCache]) -> None:
        self._make, self._lock = make, fork_safe_lock(patience=1)
        self._loans: list[_Loan] = []  # the one that was lent longest ago comes first

    def take(self, claim: Claim, tokens: Sequence[int]) -> ModelCache:
        """Return a cache that has read a beginning of some tokens. `put_back` must follow."""
        with self._lock:
            if (loan := claim.loan) and loan.claim() is claim:
                loan.is_busy = True
                return loan.cache
            idle = [loan for loan in self._loans if not loan.is_busy]
            free = [loan for loan in idle if loan.claim() is None]
            if free or len(idle) >= MOST_PAUSED:
                loan = max(free or idle[:1], key=lambda other: other.cache.reusable(tokens))
                self._loans.remove(loan)
                loan.claim, loan.is_busy = weakref.ref(claim), True
            else:
                loan = _Loan(self._make(), weakref.ref(claim))
            self._loans.append(loan)
            claim.loan = loan
        loan.cache.rewind(loan.cache.reusable(tokens))
        return loan.cache

    def put_back(self, claim: Claim, is_done: bool) -> None:
        with self._lock:
            if (loan := claim.loan) and loan.claim() is claim:
                loan.is_busy = False
                if is_done:
                    loan.claim = lambda: None
