"""Run a language model's step on a cache, with almost no work in Python.

The step is an ordinary program, `(ids, rows, past..., state...) -> (logits, likeliest)`. It reads `ids` at the position
that the length of the first `past` gives, and returns a row of logits for each of the `rows`. A `Caller` would check
every tensor of the cache in every step, so this module owns them all, and calls the executable itself.

If the runtime has a `device_memory`, the cache and the logits lie there. Only the tokens and the likeliest one move.
"""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from stepwell.errors import RunError
from stepwell.generation.limits import Limits, holds_positions
from stepwell.generation.places import places_of
from stepwell.runtime import arrays
from stepwell.runtime.executable import Executable, Sizes, abilities_of
from stepwell.runtime.formula import extend
from stepwell.runtime.program import Program, caller_of

PLANNED_STEPS = 32


class ModelCache:
    """One conversation's state, and the tokens that it has read. Only one thread may use it at a time."""

    def __init__(self, program: Program, limits: Limits) -> None:
        caller = caller_of(program)
        self.tokens: list[int] = []
        self._program, self._limits, self._signature = program, limits, program.signature
        self._weights, (self._memory, keeping) = caller.weights, places_of(caller.executable)
        self._is_torn = False  # whether a step was cut short or met a NaN, so that nothing can be reused
        ids, rows, likeliest = (np.zeros(limits.chunk, type) for type in (np.int64, np.int64, np.int32))
        self._ids, self._rows, self._likeliest = ids.data, rows.data, likeliest.data  # which are quicker to index
        self._planned: dict[int, Sizes] = {}  # by position

        signature, first = self._signature, 3 + len(limits.windows)
        specs = [*signature.inputs, *signature.state]
        sizes = [math.prod(map(int, spec.shape)) * arrays.numpy_dtype(spec.dtype).itemsize for spec in specs[first:]]
        # A tensor that the code cannot update in place has a second place, and the two take turns.
        in_place = set(abilities_of(caller.executable).overwrites)
        moving = {old: new for new, old in enumerate(signature.updated, 2) if (new, old) not in in_place}
        wanted = [limits.context, 4 * limits.vocabulary, *sizes, *(sizes[old - first] for old in moving)]
        past, self._logits, *blocks = self._blocks = self._memory.allocate(wanted)
        self._memory.write(past, np.zeros(limits.context, np.uint8))
        held, spares = dict(zip(range(first, len(specs)), blocks)), dict(zip(moving, blocks[len(sizes) :]))
        inputs = [ids.ctypes.data, rows.ctypes.data, *(held.get(n, past).address for n in range(2, len(specs)))]
        updates = [spares.get(old, held[old]).address for old in signature.updated]
        self._addresses = [*inputs, self._logits.address, likeliest.ctypes.data, *updates]
        self._logits_place = place = len(inputs)
        self._turns = [(old, place + new) for old, new in moving.items()]
        self._executable, self._executable_for_all_logits = (
            keeping([number not in on_host for number in range(len(self._addresses))])
            for on_host in ((0, 1, place + 1), (0, 1, place, place + 1))
        )

        # Keys and values need no clearing, since a step reads only positions that have been written.
        cleared = (n for n in range(first, len(signature.inputs)) if not holds_positions(specs[n].name))
        starts = [array.reshape(-1).view(np.uint8) for array in program.state().values()]
        initial = {n: np.zeros(sizes[n - first], np.uint8) for n in cleared}
        initial.update(enumerate(starts, len(signature.inputs)))
        self._initial = [(own[n], value) for n, value in initial.items() for own in (held, spares) if n in own]
        self.rewind(0)

    @property
    def logits(self) -> npt.NDArray[np.float32]:
        """The logits after the last token that `read` was given. The next step may change them."""
        return self._memory.read(self._logits).view(np.float32)

    def reusable(self, tokens: Sequence[int]) -> int:
        """How many of some tokens need not be read again.

        The last two are, so that a prompt's logits come from the same kernels whatever was read before.
        """
        own, most = self.tokens, max(0, len(tokens) - min(2, self._limits.chunk))
        shared = next((n for n, (a, b) in enumerate(zip(own, tokens)) if a != b), len(own))
        if self._is_torn or (self._limits.is_recurrent and min(shared, most) < len(own)):
            return 0
        return min(shared, most)

    def rewind(self, count: int) -> None:
        """Forget all but the first tokens: none, or as many as `reusable` gave."""
        del self.tokens[count:]
        if not count:
            for block, value in self._initial:
                self._memory.write(block, value)
            self._is_torn = False

    def read(self, tokens: Sequence[int]) -> int:
        """Read further tokens, and return the likeliest after them."""
        if len(tokens) > self._limits.chunk:
            *earlier, tokens = self._chunks(tokens)
            for chunk in earlier:
                self._step(chunk, 0, self._executable, self._addresses)
        self._rows[0] = len(tokens) - 1
        self._step(tokens, 1, self._executable, self._addresses)
        return self._likeliest[0]

    def read_all(self, tokens: Sequence[int]) -> npt.NDArray[np.float32]:
        """Read further tokens, and return the logits after each."""
        logits, done = np.empty((len(tokens), self._limits.vocabulary), np.float32), 0
        for chunk in self._chunks(tokens):
            addresses = self._addresses.copy()
            addresses[self._logits_place] = logits[done:].ctypes.data
            for row in range(len(chunk)):
                self._rows[row] = row
            self._step(chunk, len(chunk), self._executable_for_all_logits, addresses)
            done += len(chunk)
        return logits

    def _chunks(self, tokens: Sequence[int]) -> list[Sequence[int]]:
        """Equal parts of some tokens, so that none is too short to be worth reading the weights for."""
        count = math.ceil(len(tokens) / self._limits.chunk)
        return [tokens[len(tokens) * number // count : len(tokens) * (number + 1) // count] for number in range(count)]

    def _step(self, tokens: Sequence[int], rows: int, executable: Executable, addresses: list[int]) -> None:
        """Run the program once. Python finds the caches cold here, so every line shows in the time of a step."""
        for place, token in enumerate(tokens):
            self._ids[place] = token
        sizes = self._sizes(len(tokens), rows) if len(tokens) > 1 or not rows else self._sizes_of_step()
        self._is_torn = self._limits.is_recurrent
        executable.run(sizes, addresses, _no_other_shape, self._weights, self._program.threads)
        for old, new in self._turns:
            self._addresses[old], self._addresses[new] = self._addresses[new], self._addresses[old]
        self.tokens += tokens
        # A NaN spoils the earlier tokens of its chunk too, since attention multiplies it by 0 for them.
        self._is_torn = rows > 0 and self._likeliest[rows - 1] == self._limits.vocabulary

    def _sizes(self, count: int, rows: int, ahead: int = 0) -> Sizes:
        lengths = [count, rows, *self._limits.lengths_at(len(self.tokens) + ahead)]
        symbols = [lengths[symbol.input] for symbol in self._signature.symbols]
        return self._executable.sizes(extend(symbols, self._signature.computed))

    def _sizes_of_step(self) -> Sizes:
        """The sizes for one token. Those of the next steps are worked out with them, while that code is warm."""
        position = len(self.tokens)
        if position not in self._planned:
            steps = range(min(PLANNED_STEPS, self._limits.context - position))
            self._planned = {position + ahead: self._sizes(1, 1, ahead) for ahead in steps}
        return self._planned[position]


def _no_other_shape(number: int, shape: tuple[int, ...]) -> int:
    raise RunError("the shape of the model's logits depends on data")
