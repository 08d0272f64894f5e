"""The errors that `verify` measures, and their comparison with the limits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from xsarchive_formats.archive.reader import NEURAL_MODELS
from xsarchive_formats.data.matrix_errors import MatrixErrors
from xsarchive_formats.support.formatting import Report, ReportDisplay, Table, format_names

_MAX_REPORTED_ENTRIES = 30
_MAX_REPORTED_FAILURES = 5
_MAX_REPORTED_FILES = 60
_ERROR_NAMES = (
    "P0 and fission",
    "higher moments",
    "diagonals",
    "row sums",
    "totals",
    "extras",
    "shielded vectors",
)


class VerificationLimits(NamedTuple):
    """The maximum errors with which a verification passes."""

    tolerance: float  # relative error of elements
    rounding: float  # relative error of totals, extras, diagonals and row sums
    max_pcm: float
    max_flux_error: float  # relative error of group fluxes and of rates


class EntryCheck(NamedTuple):
    """The limits that apply to one entry, and the name of its extra with the largest error."""

    tolerance: float
    rounding: float
    shielded_tolerance: float  # of the vectors of a self-shielding table
    worst_extra: str = ""


class ProblemComparison(NamedTuple):
    """One problem solved from the archive and, if given, from its library. Errors are relative."""

    problem: str
    k: float | None = None
    reference_k: float | None = None
    pcm: float | None = None
    flux_error: float | None = None  # maximum over regions and groups
    scatter_rate_error: float | None = None  # maximum over cells
    fission_rate_error: float | None = None
    doubts: tuple[str, ...] = ()  # why the archive's result is unconverged or untrusted


@dataclass(frozen=True, repr=False)
class Verification(ReportDisplay):
    """The return value of `xsarchive.verify`, for an archive whose checksums are valid."""

    model: str
    limits: VerificationLimits  # `tolerance` and `rounding` are the largest of any entry
    entries: Mapping[str, MatrixErrors]  # empty if no library was given
    problems: tuple[ProblemComparison, ...]
    notes: tuple[str, ...]
    entry_checks: Mapping[str, EntryCheck]  # of the selected entries
    entry_count: int  # of the archive
    provenance: Mapping[str, Any]  # the program's version, and the digests of the inputs

    @property
    def worst(self) -> MatrixErrors | None:
        """The maximum of each error over all entries, or None if no library was given."""
        return MatrixErrors.combine_worst(self.entries.values()) if self.entries else None

    @property
    def failures(self) -> list[str]:
        """A message for each error above its limit, and each unconverged or untrusted result."""
        return [*self._iterate_entry_failures(), *self._iterate_problem_failures()]

    @property
    def passed(self) -> bool:
        """Whether there are no failures."""
        return not self.failures

    def describe_failures(self) -> str:
        """Return the first failures as one line, or "passed"."""
        failures = self.failures
        omitted = [f"and {len(failures) - _MAX_REPORTED_FAILURES} more"] * (
            len(failures) > _MAX_REPORTED_FAILURES
        )
        return "; ".join(failures[:_MAX_REPORTED_FAILURES] + omitted) or "passed"

    def summary(self) -> dict[str, Any]:
        """Return the dict that `verify --json` prints."""
        return {
            "model": self.model,
            "intact": True,
            "passed": self.passed,
            "failures": self.failures,
            "limits": self.limits._asdict(),
            "worst": None if self.worst is None else self._get_measured_errors(self.worst),
            "entries": {name: self._get_measured_errors(errors) for name, errors in self.entries.items()},
            "problems": [comparison._asdict() for comparison in self.problems],
            "notes": list(self.notes),
            "checked_entry_count": len(self.entry_checks),
            "entry_count": self.entry_count,
            "provenance": dict(self.provenance),
        }

    def build_report(self) -> Report:
        """Return the report that `verify` prints."""
        is_complete = len(self.entry_checks) == self.entry_count
        scope = "every entry" if is_complete else "each selected entry"
        facts: dict[str, object] = {"integrity": f"every checksum matches, and {scope} decodes"}
        if not is_complete:
            facts["selected"] = f"{format_names(list(self.entry_checks))}, of {self.entry_count:,} entries"
        tables, limits = [], self.limits
        if self.worst is not None:
            facts["limit of elements"] = f"{limits.tolerance:g}"
            rows = list(self.entries.items())
            if len(rows) > _MAX_REPORTED_ENTRIES:
                rows = sorted(rows, key=lambda row: row[1], reverse=True)[:_MAX_REPORTED_ENTRIES]
            rows.append((f"all {len(self.entries)}", self.worst))
            cells = [
                [name, *(_format_cell(error, ".3e") for error in self._get_measured_errors(row).values())]
                for name, row in rows
            ]
            tables.append(Table(["worst relative error", *_ERROR_NAMES], cells))
        if self.problems and self.entries:
            facts["limits of problems"] = f"{limits.max_pcm:g} pcm, {100 * limits.max_flux_error:g}%"
        if self.problems:
            header = ["problem", "k", "full matrices", "pcm", "group flux", "scatter rate", "fission rate"]
            format_specs = ["", ".7f", ".7f", "+.2f", ".3%", ".3%", ".3%"][: None if self.entries else 2]
            cells = [list(map(_format_cell, comparison, format_specs)) for comparison in self.problems]
            tables.append(Table(header[: len(format_specs)], cells))
        facts["program"] = f"xsarchive {self.provenance['version']}"
        tables.append(self._build_digest_table())
        outcome = "passed" if self.passed else "FAILED"
        return Report(f"Verification of the {self.model} archive: {outcome}", facts, tables, self.notes)

    def _build_digest_table(self) -> Table:
        provenance = self.provenance
        files = [(file.get("name"), file.get("sha256")) for file in provenance.get("against_files", ())]
        if "against_sha256" in provenance and not 0 < len(files) <= _MAX_REPORTED_FILES:
            files = [(f"{len(files):,} files" if files else "the library", provenance["against_sha256"])]
        rows = [("the archive", provenance["source_sha256"]), *files, *provenance["problem_sha256"].items()]
        return Table(["input", "SHA-256"], rows, label_column_count=2)

    def _get_measured_errors(self, errors: MatrixErrors) -> dict[str, float | None]:
        unmeasured = dict.fromkeys(("elements", "diagonals") if self.model in NEURAL_MODELS else ())
        return errors._asdict() | unmeasured

    def _iterate_entry_failures(self) -> Iterator[str]:
        for name, errors in self.entries.items():
            check = self.entry_checks[name]
            limits = [check.tolerance] * 2 + [check.rounding] * 4 + [check.shielded_tolerance]
            quantities = [f"the extra {check.worst_extra!r}" if q == "extras" else q for q in _ERROR_NAMES]
            for quantity, error, limit in zip(quantities, errors, limits, strict=True):
                if not error <= limit:
                    yield f"{name}: the error of {quantity} is {error:.3g}, above {limit:.3g}"

    def _iterate_problem_failures(self) -> Iterator[str]:
        for comparison in self.problems:
            yield from (f"{comparison.problem}: {reason}" for reason in comparison.doubts)
            if comparison.pcm is not None and not abs(comparison.pcm) <= self.limits.max_pcm:
                yield (
                    f"{comparison.problem}: the error of k is {comparison.pcm:+.3g} pcm, "
                    f"above {self.limits.max_pcm:g}"
                )
            errors = {
                "a group flux": comparison.flux_error,
                "a scattering rate": comparison.scatter_rate_error,
                "a fission rate": comparison.fission_rate_error,
            }
            for quantity, error in errors.items():
                if error is not None and not error <= (limit := self.limits.max_flux_error):
                    yield f"{comparison.problem}: the error of {quantity} is {error:.3g}, above {limit:g}"


def _format_cell(value: object, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
