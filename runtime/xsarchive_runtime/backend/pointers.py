"""Raw pointers for kernels that run both under Python and in the native library.

An *address* is an int64, and 0 is null. A pointer keeps no array alive, and no access is checked.
"""

from typing import Any

import numpy as np
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from xsarchive_runtime.backend.simd import LINE_BYTES


def _get_pointer_type(element: Any) -> Any:
    """Return the pointer type for a NumPy scalar class, or for the elements of an array or a pointer."""
    return types.CPointer(element.dtype)


@intrinsic
def _as_pointer(typing_context: Any, address: Any, element: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return _get_pointer_type(element)(types.int64, element), generate_code


@intrinsic
def _get_address(typing_context: Any, memory: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = arguments[0]
        if isinstance(memory, types.Array):
            data = context.make_array(memory)(context, builder, data).data
        return builder.ptrtoint(data, context.get_value_type(types.int64))

    return types.int64(memory), generate_code


@intrinsic
def _offset_pointer(typing_context: Any, memory: Any, count: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = arguments[0]
        if isinstance(memory, types.Array):
            data = context.make_array(memory)(context, builder, data).data
        return builder.gep(data, [arguments[1]])

    return _get_pointer_type(memory)(memory, types.intp), generate_code


@intrinsic(prefer_literal=True)
def _allocate_on_stack(typing_context: Any, count: Any, element: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = cgutils.alloca_once(builder, context.get_data_type(element.dtype), count.literal_value)
        pointer.align = LINE_BYTES
        return pointer

    is_constant = isinstance(count, types.IntegerLiteral)
    return (_get_pointer_type(element)(count, element), generate_code) if is_constant else None


@intrinsic
def _keep_alive(typing_context: Any, array: Any) -> Any:
    return types.void(array), lambda context, *_: context.get_dummy_value()


# `element` is a NumPy scalar class, or an array or a pointer whose element type is taken.
as_pointer: Any = _as_pointer  # as_pointer(address, element)
get_address: Any = _get_address  # get_address(array or pointer)
offset_pointer: Any = _offset_pointer  # offset_pointer(array or pointer, element_count): a pointer
# allocate_on_stack(constant_count, element): uninitialised, and valid until the kernel returns
allocate_on_stack: Any = _allocate_on_stack
view_array: Any = carray  # view_array(pointer, shape): a C-contiguous array that owns nothing
# to_int64(value) widens an integer. It also keeps a literal from specialising the kernel that receives it.
to_int64: Any = np.int64
# Numba frees a local array after its last use by name, so keep_alive(array) must follow its use by pointer.
keep_alive: Any = _keep_alive
