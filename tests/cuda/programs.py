"""Programs that between them use every kind of generated kernel, each with its inputs."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

Case = tuple[str, Callable[..., Any], list[Any]]

FLOATS = [jnp.float32, jnp.float64, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2]
INTEGERS = [jnp.int8, jnp.uint16, jnp.int32, jnp.uint32, jnp.int64, jnp.uint64]
REAL_UNARY = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erf_inv erfc exp expm1 floor is_finite
    log log1p neg round rsqrt sign sin sinh sqrt square tan tanh"""
REAL_BINARY = "add atan2 div max min mul pow rem sub eq ne lt ge"
INTEGER_UNARY = "bitwise_not clz neg population_count sign"
INTEGER_BINARY = """add bitwise_and bitwise_or bitwise_xor div max min mul rem shift_left shift_right_arithmetic
    shift_right_logical sub lt"""

random = np.random.default_rng(0)


def cases() -> Iterator[Case]:
    """Each program's name, function and inputs."""
    yield "floats", elementwise(REAL_UNARY, REAL_BINARY), [edge_pairs(dtype) for dtype in FLOATS]
    yield "integers", elementwise(INTEGER_UNARY, INTEGER_BINARY), [edge_pairs(dtype) for dtype in INTEGERS]
    every_half = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    yield "conversions", conversions, [every_half, *(edge_pairs(dtype)[0] for dtype in FLOATS + INTEGERS)]
    yield "moves", moves, [whole(6, 5, 4), np.array([4, -1, 0, 9, 4], np.int32)]
    yield "reductions", reductions, [whole(3, 70, 300), whole(2, 9, 8, 3)]
    yield "convolutions", convolutions, [whole(2, 6, 7, 4), whole(3, 2, 4, 5)]
    yield "products", products, [whole(2, 3, 4), whole(2, 4, 5), whole(4, 6, 7, 4), whole(3, 2, 2, 6)]
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    sharded = jax.shard_map(collectives, mesh=mesh, in_specs=P(("x", "y")), out_specs=P(("x", "y")), check_vma=False)
    yield "collectives", sharded, [whole(16, 4, 8)]


def whole(*shape: int) -> Any:
    """Small whole numbers, whose sums are exact in any order."""
    return random.integers(-4, 5, shape).astype(np.float32)


def edge_pairs(dtype: Any) -> Any:
    values: list[Any]
    if dtype in INTEGERS:
        limits = jnp.iinfo(dtype)
        values = [limits.min, limits.max, -1 if limits.min else 5, 0, 1, 2, 7, 8, 31, 32, 64, 101]
    else:
        info = jnp.finfo(dtype)
        values = [0.0, -0.0, 0.3, -0.5, 1, -1, 2.5, -3.5, 17, 1.00390626, np.inf, -np.inf, np.nan, info.max, info.tiny]
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


def elementwise(unary: str, binary: str) -> Callable[..., Any]:
    def apply(x: Any, y: Any) -> Any:
        results = [getattr(lax, name)(x) for name in unary.split()]
        return results + [getattr(lax, name)(x, y) for name in binary.split()] + [lax.clamp(x[40], y, x[60])]

    return lambda *pairs: [apply(*pair) for pair in pairs]


def conversions(*arrays: Any) -> Any:
    converted = [x.astype(dtype) for x in arrays for dtype in [*FLOATS, *INTEGERS, jnp.bool_]]
    return converted, [lax.reduce_precision(x, 4, 2) for x in arrays[1:4]], arrays[0].view(jnp.int16)


def moves(x: Any, at: Any) -> Any:
    def step(carry: Any, row: Any) -> Any:
        return lax.cond(row[0, 0] > 0, jnp.add, jnp.maximum, carry, row), carry * 2

    windows = lax.ScatterDimensionNumbers((1, 2, 3), (), (0,))
    return [
        lax.pad(x.T[::-1, 1::2], x[0, 0, 0], [(1, -1, 2), (-1, 2, 0), (0, 0, 1)]).reshape(-1, 3),
        jnp.concatenate([x, x[:, :2] + jnp.arange(4), x[:, :0]], axis=1),
        lax.dynamic_update_slice(x, lax.dynamic_slice(x, (at[3], at[2], at[1]), (2, 3, 1)), (at[0], at[3], at[2])),
        x.at[at].get(mode="clip"),
        jax.vmap(lambda row, i: row[i] + row.at[i].set(7))(x[:5], at),
        x.at[at, 1].add(x[0]),
        lax.scatter_add(x, at[:, None] % 5, jnp.stack([x[:2]] * 5), windows),
        lax.scan(step, x[0], x),
        lax.while_loop(lambda y: y.sum() < 900, lambda y: y + 1, x),
        jnp.sort(x),
    ]


def reductions(x: Any, image: Any) -> Any:
    simple = [f(x, axis=axis) for f in (jnp.sum, jnp.max, jnp.argmin) for axis in (0, 1, 2, None)]
    pooled = lax.reduce_window(image, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME", (1, 1, 2, 1), (1, 2, 1, 1))
    return simple, pooled, jax.nn.softmax(x), jnp.cumsum(image, 1), (x > 3).any(1), x.astype(jnp.bfloat16).sum((0, 2))


def products(a: Any, b: Any, image: Any, kernel: Any) -> Any:
    def convolve(image: Any, kernel: Any) -> Any:
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(image, kernel, (2, 1), [(1, 2), (0, 1)], (1, 1), (1, 2), numbers, 2)

    typed = [a.astype(t) @ b.astype(t) + 1 for t in (jnp.float64, jnp.bfloat16, jnp.float16, jnp.int32)]
    forms = [jnp.einsum(form, a, b) for form in ("bij,bjk->kib", "bij,cjk->bcik", "bij,bjk->ik", "bij,bjk->bjik")]
    value, pull_back = jax.vjp(convolve, image, kernel)
    return typed, forms, a[0].T @ a[1], a[0] @ b[0, :, 0], value, pull_back(value)


def convolutions(image: Any, kernel: Any) -> Any:
    def with_gradients(layouts: tuple[str, str, str], kernel: Any, *window: Any) -> Any:
        def convolve(image: Any, kernel: Any) -> Any:
            return lax.conv_general_dilated(image, kernel, *window, dimension_numbers=layouts)

        laid_out = jnp.einsum(f"NHWC->{layouts[0]}", image), jnp.einsum(f"HWIO->{layouts[1]}", kernel)
        value, pull_back = jax.vjp(convolve, *lax.optimization_barrier(laid_out))
        return value, pull_back(value)

    windows = [(kernel, (2, 1), [(1, 2), (0, 1)], (1, 2), (1, 2)), (kernel[:1, :1], (1, 1), "VALID")]
    layouts = [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), ("CNWH", "HOWI", "HWCN")]
    return [with_gradients(layout, *window) for layout in layouts for window in windows]


def collectives(x: Any) -> Any:
    return [
        lax.psum((x, x * 2), "x"),
        lax.psum(x.astype(jnp.bfloat16), ("x", "y")),
        lax.pmax(x, "y") + lax.axis_index(("y", "x")),
        [lax.all_gather(x, "y", axis=axis, tiled=True) for axis in (0, 2)],
        [lax.psum_scatter(x, ("x", "y"), scatter_dimension=axis, tiled=True) for axis in (0, 1)],
        [lax.all_to_all(x, "x", split, concat, tiled=True) for split, concat in ((0, 2), (2, 1))],
        lax.ppermute(x, ("x", "y"), [(0, 2), (2, 3), (1, 1)]),
    ]
