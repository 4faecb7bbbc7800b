"""Layers of a small network on the CPU, without an inference runtime.

NumPy's matrix product is fast only with a BLAS whose threads spin afterwards, which slows all other
work. This is the usual register-tiled GEMM, on LLVM's portable vectors (AVX or NEON).
"""

from typing import Any

import numpy as np
from llvmlite import ir

from dmsr_ros.utils.jit import extending, float32, jit, numba, uint32  # type: ignore[attr-defined]
from dmsr_ros.utils.threads import run_parallel_rows

LANE_COUNT = 16  # a layer's output count must be a multiple of it
_TILE_ROW_COUNT = 6
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)


def apply_layer(
    layer: np.ndarray, inputs: np.ndarray, indices: np.ndarray | None = None, *, relu: bool = True
) -> np.ndarray:
    """Return the (m, outputs) result of a fully connected layer, or of a sparse convolution.

    `inputs` is (n, channels), C-contiguous float32. `indices` (m, k), int32, names the k rows of
    `inputs` that are concatenated for each result; None takes each row alone. `layer` is
    (k * channels + 1, outputs), with the bias as its last row.
    """
    if indices is None:
        indices = np.arange(len(inputs), dtype=np.int32)[:, None]
    tile_count = -(-len(indices) // _TILE_ROW_COUNT)
    outputs = np.empty((tile_count * _TILE_ROW_COUNT, layer.shape[1]), np.float32)
    work = len(indices) * layer.size // 400
    run_parallel_rows(_multiply_tiles, tile_count, work, layer, inputs, indices, relu, outputs)
    return outputs[: len(indices)]


class _VectorType(numba.types.Type):  # type: ignore[misc,name-defined]
    """`LANE_COUNT` float32 values in registers."""


_VECTOR = _VectorType("dmsr_ros.vector")
extending.register_model(_VectorType)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _LLVM_VECTOR)
)


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _LLVM_VECTOR.as_pointer())


@extending.intrinsic  # type: ignore[untyped-decorator]
def _load_vector(_: Any, array: Any, flat_index: Any) -> Any:
    def generate_code(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(_get_vector_pointer(context, builder, *call), align=4)

    return _VECTOR(array, numba.intp), generate_code


@extending.intrinsic  # type: ignore[untyped-decorator]
def _store_vector(_: Any, array: Any, flat_index: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, *call: Any) -> None:
        builder.store(call[1][2], _get_vector_pointer(context, builder, *call), align=4)

    return numba.void(array, numba.intp, vector), generate_code


@extending.intrinsic  # type: ignore[untyped-decorator]
def _multiply_add(_: Any, vector: Any, scalar: Any, total: Any) -> Any:
    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        first = builder.insert_element(_LLVM_VECTOR(None), arguments[1], ir.IntType(32)(0))
        lanes = ir.VectorType(ir.IntType(32), LANE_COUNT)(None)
        product = builder.fmul(arguments[0], builder.shuffle_vector(first, first, lanes))
        product.flags.append("contract")
        return builder.fadd(product, arguments[2], flags=["contract"])

    return _VECTOR(vector, numba.float32, total), generate_code


@jit
def _multiply_tiles(
    first: int,
    end: int,
    layer: np.ndarray,
    inputs: np.ndarray,
    indices: np.ndarray,
    relu: bool,
    outputs: np.ndarray,
) -> None:
    width, channel_count, last = layer.shape[1], inputs.shape[1], len(indices) - 1
    flat_outputs = outputs.ravel()
    for row in range(first * _TILE_ROW_COUNT, end * _TILE_ROW_COUNT, _TILE_ROW_COUNT):
        for column in range(0, width, LANE_COUNT):
            a = b = c = d = e = f = _load_vector(layer, layer.size - width + column)
            for tap in range(indices.shape[1]):
                i, j = uint32(indices[row, tap]), uint32(indices[min(row + 1, last), tap])
                k = uint32(indices[min(row + 2, last), tap])
                m = uint32(indices[min(row + 3, last), tap])
                n = uint32(indices[min(row + 4, last), tap])
                p = uint32(indices[min(row + 5, last), tap])
                for channel in range(channel_count):
                    weights = _load_vector(layer, (tap * channel_count + channel) * width + column)
                    a = _multiply_add(weights, inputs[i, channel], a)
                    b = _multiply_add(weights, inputs[j, channel], b)
                    c = _multiply_add(weights, inputs[k, channel], c)
                    d = _multiply_add(weights, inputs[m, channel], d)
                    e = _multiply_add(weights, inputs[n, channel], e)
                    f = _multiply_add(weights, inputs[p, channel], f)
            for offset, total in enumerate((a, b, c, d, e, f)):
                _store_vector(outputs, (row + offset) * width + column, total)
        if relu:
            for index in range(uint32(row * width), uint32((row + _TILE_ROW_COUNT) * width)):
                flat_outputs[index] = max(flat_outputs[index], float32(0))
