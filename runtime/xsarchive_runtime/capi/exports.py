"""Binds the prototypes of xsarchive.h to their kernels, and compiles them."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from xsarchive_runtime.backend.object_code import Export, Prototype, compile_exports
from xsarchive_runtime.capi import archive_functions as archives
from xsarchive_runtime.capi import material_functions as materials
from xsarchive_runtime.capi import source_functions as sources

HEADER_PATH = Path(__file__).with_name("xsarchive.h")
_MESSAGE_FUNCTION = "xsa_get_last_error"
_WHOLE_SOURCE = {"is_transposed": 0, "first_group": 0, "end_group": sources.ALL_GROUPS}
_SOURCE_CONSTANTS: dict[str, dict[str, int]] = {
    "compute_scatter_source": {"matrix": sources.SCATTER, **_WHOLE_SOURCE},
    "compute_fission_source": {"matrix": sources.FISSION, "moment": 0, **_WHOLE_SOURCE},
    "compute_source": {},
}
_NO_STATE = {"axis_count": 0, "axis_names": 0, "coordinates": 0}
# The functions that share a kernel, with its remaining arguments. Each other one has a kernel of its name.
_VARIANTS: dict[str, tuple[Any, dict[str, int]]] = {
    "create_material": (materials.set_material, {"is_update": 0, "options": 0, **_NO_STATE}),
    "create_material_with_options": (materials.set_material, {"is_update": 0, **_NO_STATE}),
    "create_material_at_state": (materials.set_material, {"is_update": 0}),
    "update_material": (materials.set_material, {"is_update": 1, "archive": 0, **_NO_STATE}),
    "update_material_at_state": (materials.set_material, {"is_update": 1, "archive": 0}),
    "compute_reaction_xs": (materials.compute_xs, {"entry_name": materials.WHOLE_MATERIAL}),
    "compute_entry_xs": (materials.compute_xs, {}),
    **{
        name + suffix: (sources.compute_source, {**constants, "value_bytes": value_bytes})
        for name, constants in _SOURCE_CONSTANTS.items()
        for suffix, value_bytes in (("", 8), ("_f32", 4))
    },
}


def read_prototypes() -> list[Prototype]:
    """Return the functions that xsarchive.h declares."""
    declarations = re.findall(r"^(\w[\w *]*)(xsa_\w+)\(([^)]*)\);", HEADER_PATH.read_text(), re.MULTILINE)
    return [
        Prototype(
            name,
            result_type.strip(),
            {key: c_type.strip() for c_type, key in re.findall(r"([\w\s*]+[ *])(\w+)(?:,|$)", parameters)},
        )
        for result_type, name, parameters in declarations
    ]


@cache
def compile_library(target_cpu: str) -> list[bytes]:
    """Return the object files of the native library for `target_cpu`. They do not depend on the archive."""
    kernels, exports = vars(archives) | vars(materials) | vars(sources), []
    for prototype in read_prototypes():
        if prototype.name != _MESSAGE_FUNCTION:
            name = prototype.name.removeprefix("xsa_")
            exports.append(Export(prototype, *(_VARIANTS.get(name) or (kernels[name], {}))))
    return compile_exports(exports, _MESSAGE_FUNCTION, target_cpu)
