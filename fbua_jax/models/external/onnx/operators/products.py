"""Matrix products, and attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fbua_jax.models import ops
from fbua_jax.models.external.onnx.operators.shapes import reshaped, transpose
from fbua_jax.models.external.onnx.tensor import (
    Context,
    Tensor,
    Value,
    each_call,
    pointwise,
    refuse_if,
    tensor,
)


def _matmul(a: Tensor, b: Value, *, context: Context) -> Tensor:
    b = tensor(b)
    if b.ndim != 2 or b.calls > 1 or 0 in a.shape + b.shape:
        return each_call(jnp.matmul, a, b)
    last = a.ndim - 1  # the other axes stay where they lie
    order = *(axis for axis in a.order if axis != last), last
    result = (ops.product if context.tuned else jnp.matmul)(a.laid_out(order), b.laid_out()[0])
    return Tensor.of(result, (*a.shape[:-1], b.shape[1]), order, a.dtype)


def _gemm(
    a: Tensor,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    context: Context,
) -> Tensor:
    def flipped(x: Tensor, flip: int) -> Tensor:
        return transpose(x, perm=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if flip else x

    result = _matmul(flipped(a, transA), flipped(tensor(b), transB), context=context)
    return pointwise(lambda y, c: alpha * y + beta * c, result, 0.0 if c is None else c)


def _attention(
    q: Tensor,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,  # of an output that is refused
    softmax_precision: int = 1,
) -> Tensor:
    def by_head(x: Value, heads: int) -> Tensor:
        if x.ndim == 4:
            return tensor(x)
        split = reshaped(tensor(x), (*x.shape[:2], heads, x.shape[2] // heads))
        return transpose(split, perm=(0, 2, 1, 3))

    def attend(q: Any, k: Any, v: Any, mask: Any) -> Any:
        refuse_if(mask.shape[-1:] not in [(), k.shape[2:3]], "a mask shorter than its keys")
        k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
        scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
        if attn_mask is None and not is_causal:
            return jax.nn.softmax(scores) @ v
        bias = jnp.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        seen = (bias > -np.inf) & (np.tri(*scores.shape[2:], dtype=np.bool) | (not is_causal))
        return jax.nn.softmax(scores + bias, where=seen) @ v

    heads = by_head(q, q_num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    result = each_call(attend, *heads, np.array(True) if attn_mask is None else attn_mask)
    if q.ndim == 4:
        return result
    joined = (*q.shape[:2], q_num_heads * result.shape[3])
    return reshaped(transpose(result, perm=(0, 2, 1, 3)), joined)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Attention": _attention,
    "Einsum": lambda *values, equation: each_call(partial(jnp.einsum, equation), *values),
    "Gemm": _gemm,
    "MatMul": _matmul,
}
