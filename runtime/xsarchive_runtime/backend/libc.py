"""C library functions, messages and records for the kernels of the native library, on 64-bit Linux.

Pointers are passed as int64 addresses.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

MESSAGE_BYTES = 1024
INPUT_ERROR, RESULT_ERROR = 2, 3  # the exit statuses of the command line

_INT, _LONG = types.int32, types.int64

aligned_alloc: Any = types.ExternalFunction("aligned_alloc", _LONG(_LONG, _LONG))
calloc: Any = types.ExternalFunction("calloc", _LONG(_LONG, _LONG))
malloc: Any = types.ExternalFunction("malloc", _LONG(_LONG))
free: Any = types.ExternalFunction("free", types.void(_LONG))
memmove: Any = types.ExternalFunction("memmove", _LONG(_LONG, _LONG, _LONG))
strcmp: Any = types.ExternalFunction("strcmp", _INT(_LONG, _LONG))
strcasecmp: Any = types.ExternalFunction("strcasecmp", _INT(_LONG, _LONG))
open_file: Any = types.ExternalFunction("open", _INT(_LONG, _INT))
close_file: Any = types.ExternalFunction("close", _INT(_INT))
pread: Any = types.ExternalFunction("pread", _LONG(_INT, _LONG, _LONG, _LONG))
lseek: Any = types.ExternalFunction("lseek", _LONG(_INT, _LONG, _INT))
mmap: Any = types.ExternalFunction("mmap", _LONG(_LONG, _LONG, _INT, _INT, _INT, _LONG))  # -1 on failure
munmap: Any = types.ExternalFunction("munmap", _INT(_LONG, _LONG))


@intrinsic(prefer_literal=True)
def _write_error(typing_context: Any, message: Any, template: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        items = cgutils.unpack_tuple(builder, arguments[2], len(values))
        promoted = [
            context.cast(builder, item, kind, types.float64 if isinstance(kind, types.Float) else _LONG)
            for item, kind in zip(items, values, strict=True)
        ]
        long = ir.IntType(64)
        function_type = ir.FunctionType(ir.IntType(32), [long] * 3, var_arg=True)
        snprintf = cgutils.get_or_insert_function(builder.module, function_type, "snprintf")
        text = builder.ptrtoint(context.insert_const_string(builder.module, template.literal_value), long)
        builder.call(snprintf, [arguments[0], long(MESSAGE_BYTES), text, *promoted])
        return long(INPUT_ERROR)

    is_constant = isinstance(template, types.StringLiteral)
    return (_LONG(_LONG, template, values), generate_code) if is_constant else None


@intrinsic
def _load_record(typing_context: Any, address: Any, index: Any, record_class: Any) -> Any:
    fields = record_class.instance_class._fields
    record_type = types.NamedUniTuple(_LONG, len(fields), record_class.instance_class)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        records = builder.inttoptr(arguments[0], context.get_value_type(record_type).as_pointer())
        return builder.load(builder.gep(records, [arguments[1]]))

    return record_type(_LONG, _LONG, record_class), generate_code


@intrinsic
def _store_record(typing_context: Any, address: Any, index: Any, record: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        records = builder.inttoptr(arguments[0], arguments[2].type.as_pointer())
        builder.store(arguments[2], builder.gep(records, [arguments[1]]))
        return context.get_dummy_value()

    is_valid = all(isinstance(field, types.Integer) and field.bitwidth == 64 for field in record)
    return (types.void(_LONG, _LONG, record), generate_code) if is_valid else None


# write_error(message, "literal printf template", tuple) fills the buffer `message`, and returns INPUT_ERROR.
# Integers are %ld, addresses of strings %s, and %m is the text of errno.
write_error: Any = _write_error
load_record: Any = _load_record  # load_record(address, index, a NamedTuple class of int64 fields)
store_record: Any = _store_record  # store_record(address, index, record)
