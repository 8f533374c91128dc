"""One step of an optimizer, from the `ai.onnx.preview.training` domain."""

from collections.abc import Callable, Sequence

from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.pointwise import floats_only, number, pointwise, same_type

_DOMAIN = "ai.onnx.preview.training"


def _step(
    op: Node,
    rate: Array,
    count: Array,
    tensors: Sequence[Array],
    states: int,
    decay: float,
    rule: Callable[..., Sequence[Expr]],
) -> list[Array]:
    """Update each parameter and its state, which `rule(rate, count, parameter, gradient, *state)` gives.

    `tensors` has all the parameters, then all the gradients, and then each kind of state in turn.
    """
    parameters, rest = divmod(len(tensors), states + 2)
    if rest:
        raise op.invalid(f"has {len(tensors)} tensors, but takes {states + 2} for each parameter")

    def updated(group: Sequence[Array], which: int) -> Array:
        floats_only(op, group[0])
        same_type(op, *group)
        scalars = [scalar(number(op, x), dtypes.widened(group[0].dtype)) for x in (rate, count)]
        return pointwise(op, lambda x, gradient, *state: rule(*scalars, x, x * decay + gradient, *state)[which], *group)

    return [updated(tensors[n::parameters], which) for which in range(states + 1) for n in range(parameters)]


@lowers(f"{_DOMAIN}.Momentum")
def momentum(
    op: Node, rate: Array, count: Array, *tensors: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Array]:
    def rule(rate: Expr, count: Expr, x: Expr, gradient: Expr, velocity: Expr) -> list[Expr]:
        velocity = velocity * alpha + select(compare("gt", count, 0), gradient * beta, gradient)
        return [x - rate * (gradient + velocity * alpha if mode == "nesterov" else velocity), velocity]

    if mode not in ("standard", "nesterov"):
        raise op.invalid(f"has the mode {mode!r}")
    return _step(op, rate, count, tensors, 1, norm_coefficient, rule)


@lowers(f"{_DOMAIN}.Adagrad")
def adagrad(
    op: Node,
    rate: Array,
    count: Array,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Array]:
    def rule(rate: Expr, count: Expr, x: Expr, gradient: Expr, squares: Expr) -> list[Expr]:
        squares += gradient * gradient
        return [x - rate / (count * decay_factor + 1) * gradient / (apply("math.sqrt", squares) + epsilon), squares]

    return _step(op, rate, count, tensors, 1, norm_coefficient, rule)


@lowers(f"{_DOMAIN}.Adam")
def adam(
    op: Node,
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Array]:
    def rule(rate: Expr, count: Expr, x: Expr, gradient: Expr, mean: Expr, squares: Expr) -> list[Expr]:
        mean, squares = mean * alpha + gradient * (1 - alpha), squares * beta + gradient * gradient * (1 - beta)
        first, second = (1 - apply("math.powf", count.like(base), count) for base in (alpha, beta))
        rate = select(compare("gt", count, 0), rate * apply("math.sqrt", second) / first, rate)
        return [
            (x - rate * mean / (apply("math.sqrt", squares) + epsilon)) * (1 - norm_coefficient_post),
            mean,
            squares,
        ]

    return _step(op, rate, count, tensors, 2, norm_coefficient, rule)
