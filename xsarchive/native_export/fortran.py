"""Generates the Fortran module from the prototypes of the C header."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from xsarchive_runtime.backend.object_code import Prototype

_STRING, _STRINGS = "const char *", "const char *const *"
_DECLARATIONS = {
    "int": "integer(c_int), value :: {}",
    "size_t": "integer(c_size_t), value :: {}",
    "double": "real(c_double), value :: {}",
    "int *": "integer(c_int), intent(out) :: {}",
    "int64_t *": "integer(c_int64_t), intent(out) :: {}(*)",
    "const double *": "real(c_double), intent(in) :: {}(*)",
    "const float *": "real(c_float), intent(in) :: {}(*)",
    "double *": "real(c_double), intent(out) :: {}(*)",
    "float *": "real(c_float), intent(out) :: {}(*)",
    "const xsa_options *": "type(xsa_options), intent(in) :: {}",
    _STRING: "character(kind=c_char), intent(in) :: {}(*)",
    _STRINGS: "type(c_ptr), intent(in) :: {}(*)",
}
_WRAPPER_DECLARATIONS = {
    _STRING: "character(*), intent(in) :: {}",
    _STRINGS: "character(*), intent(in) :: {}(:)",
}
_WRAPPER_ARGUMENTS = {_STRING: "convert_to_c({})", _STRINGS: "{}_addresses"}
_OPTIONAL_PARAMETERS = ("options", "values")
_LINE_LENGTH = 110


def generate_fortran_module(prototypes: Sequence[Prototype]) -> str:
    """Return the text of xsarchive.f90. A function with strings is bound as c_NAME, and wrapped as NAME."""
    template = Path(__file__).with_name("xsarchive.f90.in").read_text()
    interfaces, wrappers = [], []
    for prototype in prototypes:
        name, c_types = prototype.name, (prototype.result_type, *prototype.parameter_types.values())
        has_strings = any("char" in c_type for c_type in c_types)
        binding = f' bind(C, name="{name}")'
        interfaces += _define_procedure(prototype, "c_" * has_strings + name, binding, {}, ["import"], [])
        if has_strings and f"function {name}(" not in template:
            wrappers += _define_wrapper(prototype)
    return template.replace("@INTERFACES@", _format_lines(interfaces, 8)).replace(
        "@WRAPPERS@", _format_lines(wrappers, 4)
    )


def _define_wrapper(prototype: Prototype) -> list[str]:
    parameters, body = prototype.parameter_types, []
    string_arrays = [name for name, c_type in parameters.items() if c_type == _STRINGS]
    for name in string_arrays:  # the length of X_names is X_count
        body += [
            f"character(kind=c_char), target :: {name}_buffer(len({name}) + 1, size({name}))",
            f"type(c_ptr) :: {name}_addresses({name.removesuffix('names')}count)",
        ]
    body += [f"call pack_names({name}, {name}_buffer, {name}_addresses)" for name in string_arrays]
    arguments = (_WRAPPER_ARGUMENTS.get(c_type, "{}").format(name) for name, c_type in parameters.items())
    body.append(f"outcome = c_{prototype.name}({', '.join(arguments)})")
    return _define_procedure(prototype, prototype.name, "", _WRAPPER_DECLARATIONS, [], body)


def _define_procedure(
    prototype: Prototype,
    name: str,
    binding: str,
    declarations: dict[str, str],
    prologue: list[str],
    body: list[str],
) -> list[str]:
    lines = list(prologue)
    for parameter, c_type in prototype.parameter_types.items():
        handle = "type(c_ptr), intent(out) :: {}" if c_type.endswith("**") else "type(c_ptr), value :: {}"
        line = (_DECLARATIONS | declarations).get(c_type, handle).format(parameter)
        lines.append(line.replace(" ::", ", optional ::") if parameter in _OPTIONAL_PARAMETERS else line)
    kind, result = "subroutine", ""
    if prototype.result_type != "void":
        kind, result = "function", " result(outcome)"
        lines.append(f"{'integer(c_int)' if prototype.result_type == 'int' else 'type(c_ptr)'} :: outcome")
    heading = f"{kind} {name}({', '.join(prototype.parameter_types)}){binding}{result}"
    return ["", heading, *(f"    {line}" for line in lines + body), f"end {kind}"]


def _format_lines(lines: Sequence[str], indent_width: int) -> str:
    indent = " " * indent_width
    wrapper = textwrap.TextWrapper(_LINE_LENGTH - 2, indent, indent + 8 * " ", break_long_words=False)
    return "\n".join(" &\n".join(wrapper.wrap(line)) for line in lines)
