"""Write small LLVM functions in which every value is a 64-bit word, be it a number or an address."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

WORD, INT, POINTER, VOID = ir.IntType(64), ir.IntType(32), ir.PointerType(), ir.VoidType()
_TYPES = {"w": WORD, "i": INT, "p": POINTER, "v": VOID}
Word: TypeAlias = Any  # a Python integer, or a value


def declare(module: Any, name: str, type: str) -> Any:
    """Declare a function. `type` has a letter for the result and for each argument: word, int, pointer or void."""
    signature = ir.FunctionType(_TYPES[type[0]], [_TYPES[letter] for letter in type[1:]])
    return module.globals.get(name) or ir.Function(module, signature, name)


class Words:
    def __init__(self, module: Any, name: str, type: str) -> None:
        self._module, self._function = module, declare(module, name, type)
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self.arguments = [self._as(argument, WORD) for argument in self._function.args]

    def _as(self, value: Word, type: Any) -> Any:
        value, builder = WORD(int(value)) if isinstance(value, int) else value, self._builder
        if isinstance(value.type, ir.PointerType):
            return value if type is POINTER else builder.ptrtoint(value, type)
        if type is POINTER:
            return builder.inttoptr(value, type)
        return builder.sext(value, type) if type is WORD else builder.trunc(value, type)

    def apply(self, operation: str, *operands: Word) -> Word:
        """Fold an integer instruction, such as "add", over some operands."""
        result, *rest = (self._as(operand, WORD) for operand in operands)
        for operand in rest:
            result = getattr(self._builder, operation)(result, operand)
        return result

    def aligned(self, size: Word, alignment: int) -> Word:
        return self.apply("and_", self.apply("add", size, alignment - 1), -alignment)

    def test(self, a: Word, relation: str, b: Word) -> Any:
        return self._builder.icmp_signed(relation, self._as(a, WORD), self._as(b, WORD))

    def select(self, test: Any, a: Word, b: Word) -> Word:
        return self._builder.select(test, self._as(a, WORD), self._as(b, WORD))

    def at(self, address: Word, slot: Word) -> Word:
        return self.apply("add", address, self.apply("mul", slot, 8))

    def load(self, address: Word, slot: Word = 0) -> Word:
        return self._builder.load(self._as(self.at(address, slot), POINTER), typ=WORD)

    def store(self, address: Word, first: Word, *values: Word) -> None:
        start = self.at(address, first)
        for slot, value in enumerate(values):
            self._builder.store(self._as(value, WORD), self._as(self.at(start, slot), POINTER))

    def stack(self, words: int) -> Word:
        return self._as(self._builder.alloca(WORD, words), WORD)

    def data(self, content: bytes) -> Word:
        type = ir.ArrayType(ir.IntType(8), len(content))
        constant = ir.GlobalVariable(self._module, type, self._module.get_unique_name("data"))
        constant.initializer, constant.global_constant, constant.align = type(bytearray(content)), True, 8
        return self._as(constant, WORD)

    def address(self, name: str, type: str) -> Word:
        return self._as(declare(self._module, name, type), WORD)

    def call(self, name: str, type: str, *arguments: Word) -> Word:
        given: Sequence[Any] = [self._as(value, _TYPES[letter]) for value, letter in zip(arguments, type[1:])]
        result = self._builder.call(declare(self._module, name, type), given)
        return None if type[0] == "v" else self._as(result, WORD)

    def finish(self, result: Word = None) -> None:
        type = self._function.return_value.type
        self._builder.ret_void() if result is None else self._builder.ret(self._as(result, type))

    def when(self, a: Word, relation: str, b: Word) -> Any:
        """Return a context whose instructions run only if a comparison holds."""
        return self._builder.if_then(self.test(a, relation, b))

    @contextmanager
    def forever(self) -> Iterator[None]:
        top = self._builder.append_basic_block()
        self._builder.branch(top)
        self._builder.position_at_end(top)
        yield
        self._builder.branch(top)

    @contextmanager
    def counting(self, first: Word, end: Word) -> Iterator[Word]:
        counter, after = self.stack(1), self._builder.append_basic_block()
        self.store(counter, 0, first)
        with self.forever():
            with self.when(number := self.load(counter), ">=", end):
                self._builder.branch(after)
            yield number
            self.store(counter, 0, self.apply("add", number, 1))
        self._builder.position_at_end(after)
