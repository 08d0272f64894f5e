"""A transport problem: materials, geometry, sources and solver settings. Checked once, on construction."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from xsarchive_formats import limits
from xsarchive_formats.data.axes import State, split_state
from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import PathLike
from xsarchive_formats.support.formatting import to_builtin
from xsarchive_formats.support.validation import check_choice, check_count, check_number, prefix_errors
from xsarchive_runtime.problem.boundaries import Spectrum, check_spectrum
from xsarchive_runtime.problem.geometry_1d import KINDS_1D, Geometry, Region
from xsarchive_runtime.problem.geometry_xy import Lattice, Pin, Span, XYGeometry
from xsarchive_runtime.problem.parsing import (
    T,
    build_dataclass,
    build_list,
    build_named,
    lower_keys,
    read_toml,
)
from xsarchive_runtime.problem.response import Response

VOID = "void"  # a material that needs no definition
DIAMOND = "diamond"
_DIAMOND_ANGLES = 8
_MAX_FLUX_ACCURACY = 0.5
_MIN_FISSION_ENERGY, _MAX_FISSION_ENERGY = 1e7, 1e9  # eV: excludes a value in MeV or J
_ERROR_CONTROL_KEYS = ("k_accuracy", "flux_accuracy", "spatial_scheme", "work_budget", "memory_budget")


@dataclass(frozen=True)
class Mixture:
    """A material of a problem. An empty composition is a void."""

    composition: Mapping[str, float]  # atoms per barn-cm, or plain weights for macroscopic entries
    temperature: float | None = None  # kelvin
    source: Spectrum | None = None  # isotropic, neutrons per cm^3 and second, wherever the material is
    state: State | None = None  # the coordinates on the entries' axes other than temperature

    def __post_init__(self) -> None:
        if not isinstance(self.composition, Mapping):
            raise InputError(f"composition must map entry names to densities, not {self.composition!r}")
        for name, density in self.composition.items():
            check_number(f"the density of {name}", density)
        if self.state is not None:
            temperature, state = split_state(self.temperature, self.state)
            object.__setattr__(self, "temperature", temperature)
            object.__setattr__(self, "state", state)
        if self.temperature is not None:
            check_number("temperature", self.temperature)
        check_spectrum("source", self.source)


@dataclass(frozen=True)
class Settings:
    """The accuracy, the discretisation and the convergence criteria of a solve."""

    angles: int | None = None  # the N of S_N. Default: refined to the accuracy, or 8 with "diamond"
    legendre_order: int | None = None  # default: the highest stored order
    tolerance: float = 1e-7  # on the relative errors of k and of the sources
    max_iterations: int = 20_000  # on all levels together
    k_accuracy: float = 20.0  # pcm: the discretisation error allowed in k
    flux_accuracy: float = 0.02  # the same, relative, in each region's total flux and each side's leakage
    spatial_scheme: str = "auto"  # "diamond" solves on exactly the stated cells, with no error control
    work_budget: float = 600.0  # in 1e9 work units, each of which takes about 1 ns of one core
    memory_budget: float = 4.0  # GB
    self_shielding: str = "geometry"  # "mixture" treats each material as infinite; "none" is unshielded
    adjoint: bool | str = False  # True for k or for the only response; otherwise the name of a response

    def __post_init__(self) -> None:
        if self.angles is not None:
            check_count("angles", self.angles, minimum=2)
            if self.angles % 2:
                raise InputError(f"angles must be even, not {self.angles}")
            limits.check_limit("angles", self.angles, limits.MAX_ANGLES)
        if self.legendre_order is not None:
            check_count("legendre_order", self.legendre_order, minimum=0)
        check_number("tolerance", self.tolerance, positive=True)
        if self.tolerance > 0.01:
            raise InputError(f"tolerance must be 0.01 or less, not {self.tolerance}")
        check_count("max_iterations", self.max_iterations)
        for name in ("k_accuracy", "flux_accuracy", "work_budget", "memory_budget"):
            check_number(name, getattr(self, name), positive=True)
        if self.flux_accuracy > _MAX_FLUX_ACCURACY:
            raise InputError(
                f"flux_accuracy is a fraction and must be {_MAX_FLUX_ACCURACY} or less, "
                f"not {self.flux_accuracy}"
            )
        check_choice("spatial_scheme", self.spatial_scheme, ("auto", DIAMOND))
        check_choice("self_shielding", self.self_shielding, ("geometry", "mixture", "none"))
        if not isinstance(self.adjoint, bool | str):
            raise InputError(f"adjoint must be true, false or the name of a response, not {self.adjoint!r}")

    @property
    def fixed_angles(self) -> int | None:
        """The S_N order of the answer, or None if the error control chooses the quadrature."""
        return self.angles or (_DIAMOND_ANGLES if self.spatial_scheme == DIAMOND else None)


@dataclass(frozen=True)
class Problem:
    """A k-eigenvalue problem or, if it has any source or inflow, a fixed-source problem."""

    materials: Mapping[str, Mixture]
    geometry: Geometry | XYGeometry
    solver: Settings = Settings()
    title: str = ""
    power: float | None = None  # W: per cm^2 of a slab, and per cm of height of a cylinder or in x-y
    energy_per_fission: float | None = None  # eV; default: from the entries' kappa_fission
    responses: Mapping[str, Response] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.geometry.materials:
            if name not in self.materials and name != VOID:
                raise InputError(
                    f"the geometry uses material {name!r}, which is not defined; "
                    f"there are {', '.join(self.materials) or 'none'}"
                )
        if self.solver.spatial_scheme == DIAMOND and not self.geometry.states_cells:
            raise InputError(f'spatial_scheme = "{DIAMOND}" needs cells in every region, column and row')
        self._check_power()
        for name, response in self.responses.items():
            with prefix_errors(f"response {name}"):
                check_choice("material", response.material, list(self.geometry.materials))
                if response.entry is not None:
                    composition = self.get_mixture(response.material).composition
                    check_choice(
                        "entry", response.entry, [key for key in composition if composition[key] > 0]
                    )
        self.get_adjoint_response()

    def _check_power(self) -> None:
        if self.power is not None:
            check_number("power", self.power, positive=True)
            if self.has_source:
                raise InputError("power scales an eigenvalue problem, but this one has a source or an inflow")
        if self.energy_per_fission is not None:
            check_number("energy_per_fission", self.energy_per_fission, positive=True)
            if not _MIN_FISSION_ENERGY <= self.energy_per_fission <= _MAX_FISSION_ENERGY:
                raise InputError(f"energy_per_fission is in eV, such as 2e8, not {self.energy_per_fission}")
            if self.power is None:
                raise InputError("energy_per_fission needs a power")

    @property
    def has_source(self) -> bool:
        """Whether this is a fixed-source problem."""
        regions = self.geometry.regions if isinstance(self.geometry, Geometry) else ()
        sources = [self.get_mixture(name).source for name in self.geometry.materials]
        sources += [region.source for region in regions]
        return bool(self.geometry.inflow) or any(source is not None for source in sources)

    def get_adjoint_response(self) -> str | None:
        """Return the name of the response whose adjoint is requested; None for k, or for no adjoint."""
        adjoint = self.solver.adjoint
        if adjoint is False or (adjoint is True and not self.has_source):
            return None
        if not self.has_source:
            raise InputError(f"adjoint = {adjoint!r} names a response, which needs a source; use true for k")
        if adjoint is True and len(self.responses) == 1:
            return next(iter(self.responses))
        if adjoint not in self.responses:
            raise InputError(
                "with a source, adjoint must be the name of a response, or true if there is one; "
                f"the responses are {', '.join(self.responses) or 'missing'}"
            )
        return str(adjoint)

    def get_mixture(self, name: str) -> Mixture:
        """Return the mixture of a material.

        Parameters
        ----------
        name : str
            A material of the geometry.

        Returns
        -------
        Mixture
            The mixture; empty for the predefined void.
        """
        return self.materials.get(name, Mixture({}))

    def get_entry_names(self) -> list[str]:
        """Return the entries that have a positive density in a material of the geometry."""
        compositions = [self.get_mixture(name).composition for name in self.geometry.materials]
        return list(dict.fromkeys(name for part in compositions for name in part if part[name] > 0))

    @classmethod
    def from_file(cls, path: PathLike) -> "Problem":
        """Read a TOML problem file.

        Parameters
        ----------
        path : PathLike
            Path of the file.

        Returns
        -------
        Problem
            The validated problem.
        """
        tree = read_toml(path)
        with prefix_errors(path):
            return parse_problem(tree)

    @classmethod
    def from_dict(cls, tree: Mapping[str, Any]) -> "Problem":
        """Build a problem from built-in values.

        Parameters
        ----------
        tree : Mapping[str, Any]
            Nested dicts and lists with the structure of a problem file.

        Returns
        -------
        Problem
            The validated problem.
        """

        return parse_problem(tree)

    def to_dict(self) -> dict[str, Any]:
        """Return nested dicts and lists from which `from_dict` rebuilds this problem."""
        tree = to_builtin(self)
        if self.solver.adjoint is False:
            del tree["solver"]["adjoint"]
        if not self.responses:
            del tree["responses"]
        return tree

    def to_stored_dict(self) -> dict[str, Any]:
        """Return the form in which datasets and studies store this problem.

        A diamond-difference problem has no `spatial_scheme` there, as in version 0.1.0, whose reader
        refuses any problem that has one.
        """
        tree = self.to_dict()
        if self.solver.self_shielding == Settings.self_shielding:
            del tree["solver"]["self_shielding"]
        if self.solver.spatial_scheme == DIAMOND:
            settings = {"angles": int(self.solver.fixed_angles or 0)} | tree["solver"]
            tree["solver"] = {key: value for key, value in settings.items() if key not in _ERROR_CONTROL_KEYS}
        return tree

    @classmethod
    def from_stored_dict(cls, tree: Mapping[str, Any]) -> "Problem":
        """Rebuild a problem from the result of `to_stored_dict`."""
        tables = lower_keys(tree)
        return parse_problem(
            tables | {"solver": {"spatial_scheme": DIAMOND} | lower_keys(tables.get("solver", {}))}
        )


def parse_problem(tree: Mapping[str, Any]) -> Problem:
    """Parse and validate the tables of a problem file.

    Parameters
    ----------
    tree : Mapping[str, Any]
        The top-level table.

    Returns
    -------
    Problem
        The validated problem.
    """
    return build_dataclass(
        Problem,
        tree,
        materials=_parse_materials,
        geometry=_parse_geometry,
        solver=lambda t: build_dataclass(Settings, t),
        responses=partial(build_named, partial(build_dataclass, Response)),
    )


def _parse_materials(table: Any) -> dict[str, Mixture]:
    return build_named(lambda material: build_dataclass(Mixture, material), table)


def _parse_geometry(table: Any) -> Geometry | XYGeometry:
    table = {"kind": "slab"} | lower_keys(table)
    kind = table["kind"].strip().lower() if isinstance(table["kind"], str) else table["kind"]
    check_choice("kind", kind, (*KINDS_1D, "xy"))
    if kind == "xy":
        spans = partial(_parse_one_or_list, partial(build_dataclass, Span))
        return build_dataclass(
            XYGeometry,
            table,
            columns=spans,
            rows=spans,
            legend=partial(build_named, _parse_unit),
            inflow=lower_keys,
        )
    if kind != "slab":
        table.setdefault("left", "reflective")
    return build_dataclass(
        Geometry, table, regions=partial(build_list, partial(build_dataclass, Region)), inflow=lower_keys
    )


def _parse_one_or_list(parse: Callable[[Any], T], value: Any) -> T | tuple[T, ...]:
    return parse(value) if isinstance(value, Mapping) else build_list(parse, value)


def _parse_unit(value: Any) -> str | Pin | Lattice:
    if isinstance(value, str):
        return value
    return build_dataclass(Lattice, value) if "map" in lower_keys(value) else build_dataclass(Pin, value)
