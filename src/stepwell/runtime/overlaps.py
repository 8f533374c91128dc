"""Find an array that a call writes and that shares memory with another."""

from collections.abc import Collection, Sequence


def overlap(spans: Sequence[tuple[int, int]], written: Collection[int]) -> tuple[int, int] | None:
    """Find a written array that overlaps another, and return the numbers of the two, or None.

    `spans` has the addresses that each array lies between.
    """
    reaching: list[int] = []
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        start, end = spans[number]
        if start < end:
            reaching = [other for other in reaching if spans[other][1] > start]
            for other in reaching:
                if other in written or number in written:
                    return (other, number) if other in written else (number, other)
            reaching.append(number)
    return None
