"""AMX's instructions as ordinary LLVM IR, after Intel's manual, so that its kernels run on any machine.

A tile is a value of 16 rows of 64 bytes, in which whatever lies outside its shape is zero.
"""

import re

_TILE = "<256 x i32>"
_DECLARATION = re.compile(r"^declare .* @llvm\.x86\.(tile\w+|tdp\w+)\.internal\(.*$", re.MULTILINE)
_QUESTION = re.compile(r"call i64 \(i64, \.\.\.\) @syscall\(i64 158, i64 4131, i64 18\)")
# For each product: the type of a part, how the left and the right ones are widened, and the type of a sum.
_PRODUCTS = {"tdpbusd": ("i8", "zext", "sext", "i32"), "tdpbf16ps": ("bfloat", "fpext", "fpext", "float")}


def _loop(counter, count, body):
    """A loop that runs at least once, with a counter of 64 bits."""
    return f"""
        br label %before_{counter}
    before_{counter}:
        br label %loop_{counter}
    loop_{counter}:
        %{counter} = phi i64 [0, %before_{counter}], [%next_{counter}, %end_{counter}]
        {body}
        br label %end_{counter}
    end_{counter}:
        %next_{counter} = add i64 %{counter}, 1
        %goes_on_{counter} = icmp ult i64 %next_{counter}, {count}
        br i1 %goes_on_{counter}, label %loop_{counter}, label %after_{counter}
    after_{counter}:"""


def _moving(destination, source):
    """Copy each row between `%memory` and `%tile`."""
    row = f"""%offset = mul i64 %m, %stride
        %there = getelementptr i8, ptr %memory, i64 %offset
        %here = getelementptr [64 x i8], ptr %tile, i64 %m
        call void @llvm.memcpy.p0.p0.i64(ptr {destination}, ptr {source}, i64 %length, i1 false)"""
    return f"%height = zext i16 %rows to i64\n%length = zext i16 %bytes to i64\n{_loop('m', '%height', row)}"


def _multiplying(part, left, right, total):
    """c[m][n] += a[m][k] * b[k / group][n][k % group], for parts `k` of which a word has `group`."""
    group, letter = (4, "") if part == "i8" else (2, "f")
    term = f"""%word = udiv i64 %k, {group}
        %within = urem i64 %k, {group}
        %at_a = getelementptr [{16 * group} x {part}], ptr %a, i64 %m, i64 %k
        %at_b = getelementptr [16 x [{group} x {part}]], ptr %b, i64 %word, i64 %n, i64 %within
        %at_c = getelementptr [16 x {total}], ptr %c, i64 %m, i64 %n
        %x = load {part}, ptr %at_a
        %y = load {part}, ptr %at_b
        %wide_x = {left} {part} %x to {total}
        %wide_y = {right} {part} %y to {total}
        %product = {letter}mul {total} %wide_x, %wide_y
        %old = load {total}, ptr %at_c
        %new = {letter}add {total} %old, %product
        store {total} %new, ptr %at_c"""
    copies = "\n".join(f"%{name} = alloca {_TILE}\nstore {_TILE} %tile_{name}, ptr %{name}" for name in "cab")
    return f"""{copies}
        %height = zext i16 %rows to i64
        %row_bytes = zext i16 %bytes to i64
        %depth_bytes = zext i16 %depth to i64
        %columns = udiv i64 %row_bytes, 4
        %parts = udiv i64 %depth_bytes, {4 // group}
        {_loop("m", "%height", _loop("n", "%columns", _loop("k", "%parts", term)))}
        %result = load {_TILE}, ptr %c
        ret {_TILE} %result"""


def _definition(name):
    shape, place = "i16 %rows, i16 %bytes", "ptr %memory, i64 %stride"
    if name == "tilezero":
        result, parameters, body = _TILE, shape, f"ret {_TILE} zeroinitializer"
    elif name == "tileloadd64":
        start = f"%tile = alloca {_TILE}\nstore {_TILE} zeroinitializer, ptr %tile"
        end = f"%result = load {_TILE}, ptr %tile\nret {_TILE} %result"
        result, parameters, body = _TILE, f"{shape}, {place}", f"{start}\n{_moving('%here', '%there')}\n{end}"
    elif name == "tilestored64":
        start = f"%tile = alloca {_TILE}\nstore {_TILE} %value, ptr %tile"
        result, parameters = "void", f"{shape}, {place}, {_TILE} %value"
        body = f"{start}\n{_moving('%there', '%here')}\nret void"
    else:
        tiles = ", ".join(f"{_TILE} %tile_{name}" for name in "cab")
        result, parameters, body = _TILE, f"{shape}, i16 %depth, {tiles}", _multiplying(*_PRODUCTS[name])
    return f"define internal {result} @spelled.{name}({parameters}) noinline {{\n{body}\n}}"


def tile_products_in(text):
    return [f"x86.{match[1]}" for match in _DECLARATION.finditer(text) if match[1] in _PRODUCTS]


def with_spelled_tiles(text, is_granted):
    """LLVM IR with no instruction of AMX, in which the system gives a fixed answer when it is asked for the unit."""
    text = _QUESTION.sub(f"add i64 0, {0 if is_granted else -1}", text)
    text = _DECLARATION.sub(lambda match: _definition(match[1]), text)
    return re.sub(r"@llvm\.x86\.(\w+)\.internal", r"@spelled.\1", text).replace("x86_amx", _TILE)
