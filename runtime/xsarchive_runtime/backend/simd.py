"""Explicit vectors for kernels, where the auto-vectoriser cannot keep sums in registers.

LLVM maps them onto whatever the processor has. Memory is a C-contiguous array or a pointer; indices are
flat and unchecked. Vectors support +, - and * with each other and with scalars. They hold float64, except
that a *line* fills a cache line with the type of the memory that it is loaded from.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from xsarchive_runtime.backend.jit import FASTMATH

LINE_BYTES = 64
LANES = 8  # cells in a float64 tile
_INDEX = ir.IntType(32)


class SimdVector(types.Type):
    """The Numba type of a vector.

    Parameters
    ----------
    lanes : int
        Number of elements.
    element : numba.types.Float
        Their type.
    """

    element = types.float64

    def __init__(self, lanes: int, element: Any = types.float64) -> None:
        self.lanes, self.element = lanes, element
        is_double = element == types.float64
        self.llvm = ir.VectorType(ir.DoubleType() if is_double else ir.FloatType(), lanes)
        super().__init__(f"Vector{lanes}" if is_double else f"FloatVector{lanes}")


@register_model(SimdVector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: SimdVector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _is_flat(array: Any) -> bool:
    return isinstance(array, types.CPointer) or (isinstance(array, types.Array) and array.layout == "C")


def get_element_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the LLVM address of flat element ``arguments[1]`` of ``arguments[0]``."""
    data = arguments[0]
    if isinstance(signature.args[0], types.Array):
        data = context.make_array(signature.args[0])(context, builder, data).data
    return builder.gep(
        data, [context.cast(builder, arguments[1], signature.args[1], types.intp)], inbounds=True
    )


def _shuffle_lanes(builder: Any, value: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(_INDEX, len(lanes)), list(lanes)))


def _broadcast_scalar(context: Any, builder: Any, value: Any, value_type: Any, vector: SimdVector) -> Any:
    if isinstance(value_type, SimdVector):
        return value
    scalar = context.cast(builder, value, value_type, vector.element)
    first = builder.insert_element(ir.Constant(vector.llvm, ir.Undefined), scalar, _INDEX(0))
    return _shuffle_lanes(builder, first, [0] * vector.lanes)


def _get_line_type(memory: Any) -> SimdVector:
    return SimdVector(8 * LINE_BYTES // memory.dtype.bitwidth, memory.dtype)


def _make_load(get_vector_type: Callable[[Any], SimdVector]) -> Any:
    @intrinsic
    def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = signature.return_type
            stored = ir.VectorType(context.get_data_type(array.dtype), vector.lanes)
            address = builder.bitcast(
                get_element_address(context, builder, signature, arguments), stored.as_pointer()
            )
            value = builder.load(address, align=array.dtype.bitwidth // 8)
            return value if array.dtype == vector.element else builder.fpext(value, vector.llvm)

        return (
            (get_vector_type(array)(array, index), generate_code)
            if _is_flat(array) and array.dtype in types.real_domain
            else None
        )

    return load_vector


def _make_splat(vector: SimdVector) -> Any:
    @intrinsic
    def splat_scalar(typing_context: Any, scalar: Any) -> Any:
        return vector(scalar), lambda context, builder, _, values: _broadcast_scalar(
            context, builder, values[0], scalar, vector
        )

    return splat_scalar


@intrinsic
def _get_zero_line(typing_context: Any, memory: Any) -> Any:
    vector = _get_line_type(memory)
    return vector(memory), lambda *_: ir.Constant(vector.llvm, None)


@intrinsic
def _get_lane_count(typing_context: Any, memory: Any) -> Any:
    return types.intp(memory), lambda context, *_: context.get_constant(
        types.intp, _get_line_type(memory).lanes
    )


@intrinsic
def _transpose_square(
    typing_context: Any, source: Any, source_stride: Any, target: Any, target_stride: Any
) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        size, alignment = _get_line_type(source).lanes // 2, source.dtype.bitwidth // 8

        def get_row_address(pointer_and_stride: Any, row: int) -> Any:
            pointer, stride = pointer_and_stride
            address = builder.gep(pointer, [builder.mul(stride, stride.type(row))])
            return builder.bitcast(address, SimdVector(size, source.dtype).llvm.as_pointer())

        rows = [builder.load(get_row_address(arguments[:2], row), align=alignment) for row in range(size)]
        # Each step exchanges the off-diagonal blocks of width `step`.
        for step in (1, 2, 4)[: size.bit_length() - 1]:
            low = [size + lane - step if lane & step else lane for lane in range(size)]
            masks = [
                ir.Constant(ir.VectorType(_INDEX, size), [lane + shift for lane in low])
                for shift in (0, step)
            ]
            rows = [
                builder.shuffle_vector(rows[row & ~step], rows[row | step], masks[bool(row & step)])
                for row in range(size)
            ]
        for row, value in enumerate(rows):
            builder.store(value, get_row_address(arguments[2:], row), align=alignment)
        return context.get_dummy_value()

    return types.void(source, types.intp, source, types.intp), generate_code


load4, load8 = _make_load(lambda _: SimdVector(4)), _make_load(lambda _: SimdVector(8))
load_line = _make_load(_get_line_type)
get_zero_line: Any = _get_zero_line  # get_zero_line(memory)
get_lane_count: Any = _get_lane_count  # get_lane_count(memory): the number of its elements in a line
# transpose_square(source, source_stride, target, target_stride) copies a square of half a line, between
# pointers.
transpose_square: Any = _transpose_square
splat4, splat8 = _make_splat(SimdVector(4)), _make_splat(SimdVector(8))


@intrinsic
def _store_value(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_vector = isinstance(value, SimdVector)
        stored = arguments[2] if is_vector else context.cast(builder, arguments[2], value, array.dtype)
        if is_vector and value.element != array.dtype:
            stored = builder.fptrunc(stored, SimdVector(value.lanes, array.dtype).llvm)
        address = builder.bitcast(
            get_element_address(context, builder, signature, arguments), stored.type.as_pointer()
        )
        builder.store(stored, address, align=array.dtype.bitwidth // 8)
        return context.get_dummy_value()

    if _is_flat(array) and (
        not isinstance(value, SimdVector) or array.dtype in (value.element, types.float32)
    ):
        return types.void(array, index, value), generate_code
    return None


@intrinsic
def _load_scalar(typing_context: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(get_element_address(context, builder, signature, arguments))

    return (array.dtype(array, index), generate_code) if _is_flat(array) else None


@intrinsic
def _sum_lanes(typing_context: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, half = arguments[0], vector.lanes // 2
        while half:
            value = builder.fadd(
                _shuffle_lanes(builder, value, range(half)),
                _shuffle_lanes(builder, value, range(half, 2 * half)),
            )
            half //= 2
        return builder.extract_element(value, _INDEX(0))

    return types.float64(vector), generate_code


@intrinsic
def _vector_abs(typing_context: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = ir.FunctionType(vector.llvm, [vector.llvm])
        fabs = cgutils.get_or_insert_function(builder.module, value_type, f"llvm.fabs.v{vector.lanes}f64")
        return builder.call(fabs, arguments)

    return vector(vector), generate_code


@intrinsic
def _fused_multiply_add(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = ir.FunctionType(arguments[0].type, [value.type for value in arguments])
        name = f"v{left.lanes}f64" if isinstance(left, SimdVector) else "f64"
        fused = cgutils.get_or_insert_function(builder.module, value_type, f"llvm.fmuladd.{name}")
        # Numba adds its fast-math flags only to instructions that have none.
        return builder.call(fused, arguments, fastmath=("contract",))

    return left(left, left, left), generate_code


fma: Any = (
    _fused_multiply_add  # fma(left, right, addend) = left * right + addend, which LLVM may not reassociate.
)
store: Any = _store_value  # store(array, index, vector or float)
load_scalar: Any = _load_scalar  # load_scalar(array, index): one element, without negative-index wraparound
sum_lanes: Any = _sum_lanes
vector_abs: Any = _vector_abs


def _define_operator(instruction: str, *operators: Callable[[Any, Any], Any]) -> None:
    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, SimdVector) else right

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            operands = [
                _broadcast_scalar(context, builder, value, value_type, vector) for value, value_type in pairs
            ]
            return getattr(builder, instruction)(*operands, flags=FASTMATH)

        return vector(left, right), generate_code

    # Numba compares these signatures by text, annotations included.
    def apply_operator(left: Any, right: Any) -> Any:
        return apply_instruction(left, right)

    def select_overload(left: Any, right: Any) -> Any:
        return apply_operator if isinstance(left, SimdVector) or isinstance(right, SimdVector) else None

    for symbol in operators:
        overload(symbol)(select_overload)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
