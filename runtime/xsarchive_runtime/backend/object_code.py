"""Ahead-of-time compilation of kernels into position-independent object code with a C interface.

An exported kernel takes the address of its thread's message buffer, then int64 and float64 arguments, and
returns a status. Its C function is compiled for the oldest processor of the architecture, and enters the code
for the target processor only if the running one supports it.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types

from xsarchive_runtime.backend.libc import INPUT_ERROR, MESSAGE_BYTES
from xsarchive_runtime.backend.processors import emit_support_test, list_target_cpus

_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_STRING = _BYTE.as_pointer()
_SCALAR_TYPES = {"int": _INT, "double": ir.DoubleType(), "void": ir.VoidType()}  # the others are 64-bit words


class Prototype(NamedTuple):
    """The declaration of a C function."""

    name: str
    result_type: str
    parameter_types: Mapping[str, str]  # by name, such as "const double *"


class Export(NamedTuple):
    """A C function that calls a kernel. Parameters are matched by name."""

    prototype: Prototype
    kernel: Any
    constants: Mapping[str, int]  # for the kernel's parameters that the C function lacks


def compile_exports(exports: Sequence[Export], message_function: str, target_cpu: str) -> list[bytes]:
    """Compile C functions into object files that refer only to libc and libm.

    Parameters
    ----------
    exports : Sequence[Export]
    message_function : str
        The name of a further C function, which returns the calling thread's last message.
    target_cpu : str
        A result of `resolve_target_cpu`.

    Returns
    -------
    list of bytes
        The contents of the object files.
    """
    interface, adapters = ir.Module("interface"), ir.Module("adapters")
    message = ir.GlobalVariable(interface, ir.ArrayType(_BYTE, MESSAGE_BYTES), "message")
    message.linkage, message.storage_class = "internal", "thread_local"
    message.initializer = ir.Constant(message.value_type, None)
    is_supported = _define_support_function(interface, target_cpu)
    _define_message_function(interface, message_function, message, is_supported, target_cpu)
    # The arrays of exported kernels own no memory, so they need no reference counts.
    for name in ("NRT_incref", "NRT_decref"):
        function = ir.Function(adapters, ir.FunctionType(ir.VoidType(), [_STRING]), name)
        ir.IRBuilder(function.append_basic_block()).ret_void()
    libraries = {}
    for export in exports:
        adapter, libraries[export.kernel] = _define_adapter(adapters, export)
        _define_c_function(interface, export.prototype, adapter, message, is_supported)
    kernels = _parse_module(adapters)
    for library in libraries.values():
        # Its functions are linkonce_odr, so only those that are called are linked.
        kernels.link_in(library._get_module_for_linking(), preserve=True)
    for function in kernels.functions:
        if not function.is_declaration and not function.name.startswith("adapter_"):
            function.linkage = "internal"
    return [_emit_object(_parse_module(interface), list_target_cpus()[0]), _emit_object(kernels, target_cpu)]


def _parse_module(module: ir.Module) -> Any:
    module.triple = binding.get_process_triple()
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return parsed


def _emit_object(module: Any, cpu: str) -> bytes:
    binding.initialize_native_asmparser()  # for CPUID
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(cpu, opt=3, reloc="pic", codemodel="small")
    module.data_layout = str(machine.target_data)
    return machine.emit_object(module)


def _define_support_function(module: ir.Module, target_cpu: str) -> ir.Function:
    """Define a function that returns whether `target_cpu` is supported. It remembers a positive result."""
    is_known = ir.GlobalVariable(module, _BYTE, "is_known_supported")
    is_known.linkage, is_known.initializer = "internal", _BYTE(0)
    function = ir.Function(module, ir.FunctionType(ir.IntType(1), []), "is_supported")
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    with builder.if_then(builder.trunc(builder.load_atomic(is_known, "monotonic", 1), ir.IntType(1))):
        builder.ret(ir.IntType(1)(1))
    result = emit_support_test(builder, target_cpu)
    builder.store_atomic(builder.zext(result, _BYTE), is_known, "monotonic", 1)
    builder.ret(result)
    return function


def _define_message_function(
    module: ir.Module, name: str, message: ir.Value, is_supported: ir.Function, target_cpu: str
) -> None:
    text = bytearray(
        f"this library was compiled for {target_cpu}, which this processor does not support: "
        "export it again with an older --target-cpu\0".encode()
    )
    refusal = ir.GlobalVariable(module, ir.ArrayType(_BYTE, len(text)), "refusal")
    refusal.linkage, refusal.global_constant = "internal", True
    refusal.initializer = ir.Constant(refusal.value_type, text)
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(_STRING, []), name).append_basic_block())
    strings = (builder.bitcast(variable, _STRING) for variable in (message, refusal))
    builder.ret(builder.select(builder.call(is_supported, []), *strings))


def _list_parameter_types(prototype: Prototype) -> list[ir.Type]:
    return [_SCALAR_TYPES.get(c_type, _LONG) for c_type in prototype.parameter_types.values()]


def _define_adapter(module: ir.Module, export: Export) -> tuple[ir.Function, Any]:
    """Define a call of the kernel by Numba's convention. Return it and the kernel's code library."""
    prototype, kernel, constants = export
    function_type = ir.FunctionType(_INT, [_LONG, *_list_parameter_types(prototype)])
    adapter = ir.Function(module, function_type, f"adapter_{prototype.name}")
    builder = ir.IRBuilder(adapter.append_basic_block())
    values = {name: _LONG(value) for name, value in constants.items()}
    for name, value in zip(["message", *prototype.parameter_types], adapter.args, strict=True):
        values[name] = builder.sext(value, _LONG) if value.type == _INT else value
    arguments = [values.pop(name) for name in inspect.signature(kernel.py_func).parameters]
    assert not values, f"the kernel of {prototype.name} lacks the parameters {list(values)}"
    signature = tuple(types.int64 if value.type == _LONG else types.float64 for value in arguments)
    kernel.compile(signature)
    compiled = kernel.overloads[signature]
    context, result_type = compiled.target_context, compiled.signature.return_type
    assert types.unliteral(result_type) == types.int64
    callee = context.declare_function(module, compiled.fndesc)
    exception, status = context.call_conv.call_function(builder, callee, result_type, signature, arguments)
    builder.ret(builder.select(exception.is_error, _INT(INPUT_ERROR), builder.trunc(status, _INT)))
    return adapter, compiled.library


def _define_c_function(
    module: ir.Module,
    prototype: Prototype,
    adapter: ir.Function,
    message: ir.Value,
    is_supported: ir.Function,
) -> None:
    function_type = ir.FunctionType(_SCALAR_TYPES[prototype.result_type], _list_parameter_types(prototype))
    function = ir.Function(module, function_type, prototype.name)
    builder = ir.IRBuilder(function.append_basic_block())

    def return_status(status: ir.Value) -> None:
        builder.ret_void() if prototype.result_type == "void" else builder.ret(status)

    with builder.if_then(builder.call(is_supported, [])):
        callee = ir.Function(module, adapter.function_type, adapter.name)
        return_status(builder.call(callee, [builder.ptrtoint(message, _LONG), *function.args]))
    return_status(_INT(INPUT_ERROR))
