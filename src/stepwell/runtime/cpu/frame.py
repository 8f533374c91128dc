"""A call's frame, as a device's runtime sees it when the host function calls into Python."""

import ctypes

from stepwell.runtime.cpu import abi


class Frame:
    def __init__(self, address: int) -> None:
        self._words = (ctypes.c_int64 * abi.ARGUMENTS).from_address(address)

    @property
    def is_stopped(self) -> bool:
        """Whether nothing may run, because a check has failed or the call is skipping what it has already done."""
        return bool(self._words[abi.STATUS])

    def stop(self) -> None:
        """Skip the rest of the call. The runtime must raise an error once it returns."""
        self._words[abi.STATUS] = -1

    def add_time(self, launch: int, seconds: float) -> None:
        if times := self._words[abi.TIMES]:
            ctypes.c_int64.from_address(times + 8 * launch).value += round(seconds * 1e9)
