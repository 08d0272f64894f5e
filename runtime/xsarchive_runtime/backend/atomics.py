"""Atomic operations on an element of an int64 array or pointer, for kernels that share counters."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from xsarchive_runtime.backend.simd import get_element_address


@intrinsic
def _atomic_load(typing_context: Any, counters: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(get_element_address(context, builder, signature, arguments), "acquire", 8)

    return types.int64(counters, index), generate_code


@intrinsic
def _atomic_add(typing_context: Any, counters: Any, index: Any, amount: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = get_element_address(context, builder, signature, arguments)
        return builder.atomic_rmw("add", address, arguments[2], "acq_rel")

    return types.int64(counters, index, types.int64), generate_code


@intrinsic
def _compare_and_increment(typing_context: Any, counters: Any, index: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = get_element_address(context, builder, signature, arguments)
        incremented = builder.add(arguments[2], arguments[2].type(1))
        outcome = builder.cmpxchg(address, arguments[2], incremented, "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(counters, index, types.int64), generate_code


@intrinsic
def _install_address(typing_context: Any, slots: Any, index: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slot, null = builder.gep(arguments[0], [arguments[1]]), arguments[2].type(0)
        return builder.extract_value(builder.cmpxchg(slot, null, arguments[2], "acq_rel", "acquire"), 1)

    return types.boolean(slots, types.int64, types.int64), generate_code


@intrinsic
def _atomic_store(typing_context: Any, slots: Any, index: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(arguments[2], builder.gep(arguments[0], [arguments[1]]), "release", 8)
        return context.get_dummy_value()

    return types.void(slots, types.int64, types.int64), generate_code


# atomic_load(counters, index) has acquire ordering: earlier writes of other threads are visible.
atomic_load: Any = _atomic_load
atomic_add: Any = _atomic_add
# compare_and_increment(counters, index, value) increments the counter if it equals `value`, and returns
# whether it did.
compare_and_increment: Any = _compare_and_increment
# install_address(slots, index, address) atomically sets a slot that is 0, and returns whether it did.
install_address: Any = _install_address
atomic_store: Any = _atomic_store  # atomic_store(slots, index, value)
