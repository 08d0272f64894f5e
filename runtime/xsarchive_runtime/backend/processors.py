"""The target processors of the native library, and the machine code that detects them at run time."""

import platform
import sys
from typing import NamedTuple

from llvmlite import binding, ir

from xsarchive_formats.errors import InputError


class _Level(NamedTuple):
    """What a level of the x86-64 psABI adds to the previous one."""

    features: str  # LLVM's names
    leaf_1_ecx: tuple[int, ...] = ()  # the bits of the same features in the results of CPUID
    leaf_7_ebx: tuple[int, ...] = ()
    extended_ecx: tuple[int, ...] = ()
    enabled_states: tuple[int, ...] = ()  # bits of XCR0: registers that the operating system saves


_X86_LEVELS = {
    "x86-64": _Level(""),
    "x86-64-v2": _Level("sse3 ssse3 cx16 sse4.1 sse4.2 popcnt sahf", (0, 9, 13, 19, 20, 23), (), (0,)),
    "x86-64-v3": _Level(
        "fma movbe xsave avx f16c bmi avx2 bmi2 lzcnt", (12, 22, 26, 28, 29), (3, 5, 8), (5,), (1, 2)
    ),
    "x86-64-v4": _Level(
        "avx512f avx512dq avx512cd avx512bw avx512vl", (), (16, 17, 28, 30, 31), (), (5, 6, 7)
    ),
}
_OSXSAVE_BIT = 27
_WORD = ir.IntType(32)


def list_target_cpus() -> list[str]:
    """Return the targets for this machine's architecture, from the oldest to the newest."""
    targets = {"x86_64": list(_X86_LEVELS), "aarch64": ["generic"]}.get(platform.machine())
    if sys.platform != "linux" or sys.maxsize < 2**32 or targets is None:
        raise InputError(
            f"format native needs 64-bit x86 or Arm Linux, not {sys.platform} on {platform.machine()}"
        )
    return targets


def resolve_target_cpu(name: str | None) -> str:
    """Validate the target `name`. None and "native" select the newest one that this machine supports."""
    targets = list_target_cpus()
    if name in (None, "native"):
        host_features, supported = binding.get_host_cpu_features(), targets[0]
        for target in targets[1:]:
            if not all(map(host_features.get, _X86_LEVELS[target].features.split())):
                break
            supported = target
        return supported
    if name not in targets:
        raise InputError(f"the target processor must be native or one of {', '.join(targets)}, not {name!r}")
    return name


def emit_support_test(builder: ir.IRBuilder, target_cpu: str) -> ir.Value:
    """Emit baseline code whose i1 result is whether the running processor supports `target_cpu`."""
    is_supported = ir.IntType(1)(1)
    if target_cpu not in _X86_LEVELS:
        return is_supported

    def run_cpuid(leaf: int, register: int) -> ir.Value:
        function_type = ir.FunctionType(ir.LiteralStructType([_WORD] * 4), [_WORD] * 2)
        constraints = "={ax},={bx},={cx},={dx},{ax},{cx}"
        registers = builder.asm(function_type, "cpuid", constraints, [_WORD(leaf), _WORD(0)], True)
        return builder.extract_value(registers, register)

    def has_bits(value: ir.Value, bits: tuple[int, ...]) -> ir.Value:
        mask = _WORD(sum(1 << bit for bit in bits))
        return builder.icmp_unsigned("==", builder.and_(value, mask), mask)

    leaf_1, first_block = run_cpuid(1, 2), builder.block
    with builder.if_then(has_bits(leaf_1, (_OSXSAVE_BIT,))):  # otherwise XGETBV is an illegal instruction
        function_type = ir.FunctionType(_WORD, [_WORD])
        states = builder.asm(function_type, "xgetbv", "={ax},{cx},~{dx}", [_WORD(0)], True)
        xgetbv_block = builder.block
    enabled_states = builder.phi(_WORD)
    enabled_states.add_incoming(_WORD(0), first_block)
    enabled_states.add_incoming(states, xgetbv_block)
    leaf_7 = builder.select(builder.icmp_unsigned(">=", run_cpuid(0, 0), _WORD(7)), run_cpuid(7, 1), _WORD(0))
    values = (leaf_1, leaf_7, run_cpuid(0x8000_0001, 2), enabled_states)
    for level in list(_X86_LEVELS.values())[: list(_X86_LEVELS).index(target_cpu) + 1]:
        for value, bits in zip(values, level[1:], strict=True):
            is_supported = builder.and_(is_supported, has_bits(value, bits))
    return is_supported
