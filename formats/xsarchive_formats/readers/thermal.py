"""Selection among a nuclide's thermal scattering matrices."""

from collections.abc import Mapping

from xsarchive_formats.data.record import NO_THERMAL_SCATTERING
from xsarchive_formats.errors import InputError
from xsarchive_formats.readers.contents import ImportLog
from xsarchive_formats.readers.njoy_reactions import TransferMatrix
from xsarchive_formats.readers.options import ReadOptions

FREE_GAS = 221
THERMAL = range(FREE_GAS, 251)
# NJOY's names for MT221 onwards. A $ marks the elastic component of the preceding set.
_NJOY_NAMES = (
    "free hh2o poly poly$ hzrh hzrh$ benz dd2o graph graph$ be be$ bebeo bebeo$ zrzrh zrzrh$ "
    "obeo obeo$ ouo2 ouo2$ uuo2 uuo2$ al al$ fe fe$ mt247 mt248 mt249 mt250"
)
THERMAL_NAMES = dict(zip(THERMAL, _NJOY_NAMES.split(), strict=True))


def select_thermal_set(
    matrices: Mapping[int, TransferMatrix], options: ReadOptions, log: ImportLog
) -> list[int]:
    """Select the thermal scattering set of one nuclide.

    Parameters
    ----------
    matrices : Mapping[int, TransferMatrix]
        The nuclide's matrices, by MT number.
    options : ReadOptions
        Reader options.
    log : ImportLog
        Receives the notes and defects of the entry.

    Returns
    -------
    list[int]
        The MT numbers of the selected set; empty if there is none.
    """
    sets = _group_thermal_sets({mt: _is_diagonal(matrices[mt]) for mt in THERMAL if mt in matrices})
    requested = options.get_thermal_sets()
    available = ", ".join(f"{THERMAL_NAMES[mt]} (MT{mt})" for mt in sets)
    if requested == ["none"]:
        log.add_note(
            f"thermal matrices are {f'left out: {available}' if sets else 'absent'}, "
            "so nothing scatters upwards"
        )
        return []
    if not sets:
        log.add_defect(
            NO_THERMAL_SCATTERING,
            "it has no thermal matrices (MF6 MT221 to MT250, from THERMR), so nothing scatters upwards",
        )
        return []
    matches = [(mt, name) for name in requested for mt in sets if name in (str(mt), THERMAL_NAMES[mt])]
    if matches:
        selected = matches[0][0]
        log.thermal_sets.update(name for _, name in matches)
    elif len(sets) == 1 and (not requested or FREE_GAS in sets):
        selected = min(sets)
    else:
        raise InputError(f"choose its thermal scattering with --thermal: none, {available}")
    alternatives = f"; --thermal chooses among none, {available}"
    used = " and ".join(f"MT{mt}" for mt in sets[selected])
    log.add_note(
        f"thermal set {THERMAL_NAMES[selected]} ({used}) "
        f"replaces elastic scattering where it has data{alternatives}"
    )
    return sets[selected]


def _is_diagonal(matrix: TransferMatrix) -> bool:
    """Test the non-zero elements only: NJOY closes each matrix with a zero that is off the diagonal."""
    return not matrix.values[:, matrix.sources != matrix.sinks].any()


def _group_thermal_sets(is_diagonal: Mapping[int, bool]) -> dict[int, list[int]]:
    """Map each inelastic MT number to itself and its elastic components.

    THERMR numbers an elastic component after the user-specified MT, so the names alone are unreliable.
    """
    sets: dict[int, list[int]] = {}
    for mt, diagonal in is_diagonal.items():
        inelastic_mt = max(sets, default=FREE_GAS)
        is_consecutive = inelastic_mt != FREE_GAS and sets[inelastic_mt][-1] == mt - 1
        if is_consecutive and diagonal and (THERMAL_NAMES[mt].endswith("$") or not is_diagonal[inelastic_mt]):
            sets[inelastic_mt].append(mt)
        else:
            sets[mt] = [mt]
    return sets
