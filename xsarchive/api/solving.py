"""Opening sources and solving problems. Numba is imported only on a call."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from xsarchive.inputs import ProblemLike, SourceLike, as_problem, as_store
from xsarchive.provenance import build_provenance
from xsarchive_formats.support.formatting import Progress

if TYPE_CHECKING:
    import numpy as np

    from xsarchive_runtime.materials.store import Store
    from xsarchive_runtime.results.result import Result


def open(source: SourceLike, **reader_options: Any) -> "Store":
    """Open an archive or a library file, to mix materials from it and to solve with it.

    Parameters
    ----------
    source : path, Library, Archive or Store
        The cross sections: an archive or library file, or an open one.
    **reader_options
        Reader options of `read_library`, such as `select`, `rename` and `sigma_zero` (barns). They apply only
        to library files.

    Returns
    -------
    Store
        Decodes each entry on first use and caches it.
    """
    return as_store(source, **reader_options)


def solve(
    source: SourceLike,
    problem: ProblemLike,
    *,
    start: "Result | None" = None,
    discretisation: Mapping[str, Any] | None = None,
    allow_untrusted: bool = False,
    observe: "Callable[[np.ndarray], None] | None" = None,
    progress: Progress | None = None,
) -> "Result":
    """Solve for k or, if the problem has fixed sources, for their flux.

    Parameters
    ----------
    source : path, Library, Archive or Store
        The cross sections: an archive or library file, or an open one.
    problem : path, Problem or dict
        The problem: a TOML file, a `Problem`, or a dict with the keys of a problem file.
    start : Result, optional
        The result of a similar problem, whose flux is the initial guess.
    discretisation : dict, optional
        The `discretisation` of a similar problem's result; by default that of `start`. The same mesh and
        angles are used unless they miss the accuracy, so that the two results can be subtracted.
    allow_untrusted : bool
        Return a result, marked as untrusted, despite a large neural error or data that is inadequate for it.
    observe : callable, optional
        Called with the scalar flux of each iteration.
    progress : callable, optional
        Called as `progress(stage, done, total)`.

    Returns
    -------
    Result
        The eigenvalue, fluxes, reaction rates and convergence data.

    Raises
    ------
    ConvergenceError
        If the iteration does not reach its tolerance.
    AccuracyError
        If `k_accuracy` or `flux_accuracy` is not reached within the budgets.
    UntrustedError
        If the result is untrusted and `allow_untrusted` is false.
    """
    validated_problem = as_problem(problem)
    from xsarchive.api.interpolation_error import add_interpolation_error
    from xsarchive_runtime import solver
    from xsarchive_runtime.results.provenance import collect_entry_notes

    store = as_store(source)
    provenance = build_provenance(store, problem)
    result = solver.solve_problem(
        store,
        validated_problem,
        start=start,
        discretisation=discretisation,
        include_adjoint=True,
        allow_untrusted=allow_untrusted,
        observe=observe,
        progress=progress,
    )
    notes = (*collect_entry_notes(store, validated_problem, result.legendre_order), *result.notes)
    result = replace(result, notes=tuple(dict.fromkeys(notes)), provenance=provenance)
    return add_interpolation_error(store, validated_problem, result)
