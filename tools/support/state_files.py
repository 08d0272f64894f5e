"""Small ISOXML and Serpent files, with two-group data that is linear in a scale factor."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

TOTAL = np.array([0.5, 1.25])
SCATTER = np.array([[[0.46, 0.02], [0.001, 1.1]], [[0.2, -0.004], [0.0005, 0.3]]])  # [l, from, to]
NU_FISSION = np.array([0.008, 0.2])
CHI = np.array([0.99, 0.01])
CHI_DELAYED = np.array([0.9, 0.1])
BETA = np.array([0.002, 0.004, 0.001])
DECAY = np.array([0.01, 0.1, 1.0])
KAPPA_MEV = 200.0
NU = 2.5


def format_numbers(values: object) -> str:
    return " ".join(f"{value:.8E}" for value in np.ravel(np.asarray(values)))


def build_isoxml_reactions(scale: float = 1.0, is_banded: bool = False) -> dict[str, str]:
    """Return the XML element of each reaction. `scale` multiplies fission."""
    scattering = format_numbers(SCATTER.swapaxes(1, 2))
    vectors = {
        "Total": TOTAL,
        "Absorption": TOTAL - SCATTER[0].sum(axis=1),
        "nuFission": scale * NU_FISSION,
        "kappaFission": scale * NU_FISSION / NU * KAPPA_MEV * 1.602176634e-13,
        "FissionSpectrum": CHI,
        "NeutronVelocity": [1e7, 4e5],
        "DNFraction": BETA,
        "DNSpectrum": CHI_DELAYED,
        "DNPlambda": DECAY,
    }
    elements = {tag: f"<{tag}>{format_numbers(values)}</{tag}>" for tag, values in vectors.items()}
    if is_banded:
        profile = f"<Profile>{'1 2 ' * 4}</Profile><Value>{scattering}</Value>"
        return elements | {"Scattering": f'<Scattering profile="1">{profile}</Scattering>'}
    return elements | {"Scattering": f"<Scattering>{scattering}</Scattering>"}


def build_isoxml_block(reactions: Mapping[str, str], tag: str = "Isotope", name: str = "pseudo") -> str:
    return "\n".join([f'<{tag} Name="{name}" L="1" I="3">', *reactions.values(), f"</{tag}>"])


def build_isoxml_file(
    axes: Mapping[str, Sequence[float]], tables: Sequence[str], librarywise: str = ""
) -> str:
    """Return a file with the library "7". `tables` has the blocks of each grid point, in row-major order."""
    grid_indices = product(*(range(1, len(values) + 1) for values in axes.values()))
    return "\n".join(
        [
            '<ISOXML>\n<Multigroup_Cross_Section_Libraries Name="sample" NGroup="2">',
            f'<Multigroup_Cross_Section_Library ID="7">\n<Tabulation>{" ".join(axes)}</Tabulation>',
            *(f"<{name}>{' '.join(map(str, values))}</{name}>" for name, values in axes.items()),
            *(
                f'<Table gridIndex="{" ".join(map(str, indices))}">\n{blocks}\n</Table>'
                for indices, blocks in zip(grid_indices, tables, strict=False)
            ),
            librarywise,
            "</Multigroup_Cross_Section_Library>\n</Multigroup_Cross_Section_Libraries>\n</ISOXML>\n",
        ]
    )


def build_serpent_variables(scale: float = 1.0) -> dict[str, np.ndarray]:
    """Return the mean values of one universe. `scale` multiplies fission."""
    return {
        "INF_TOT": TOTAL,
        "INF_FISS": scale * NU_FISSION / NU,
        "INF_NSF": scale * NU_FISSION,
        "INF_KAPPA": np.full(2, KAPPA_MEV),
        "INF_CHIT": CHI,
        "INF_CHID": CHI_DELAYED,
        "INF_S0": 0.999 * SCATTER[0].ravel(),
        **{f"INF_SP{order}": SCATTER[min(order, 1)].ravel() / max(order, 1) for order in range(8)},
        "BETA_EFF": np.array([BETA.sum(), *BETA]),
        "LAMBDA": np.array([0.4, *DECAY]),
    }


def _append_errors(means: np.ndarray) -> str:
    return " ".join(f"{value:.8E} 0.00123" for value in means)


def build_serpent_results(cases: Sequence[tuple[str, float, float, float]]) -> str:
    """Return a _res.m file. Each case is a universe, a burnup, a time in days and a scale."""
    lines = []
    for universe, burnup, days, scale in cases:
        lines += [
            "\n% Increase counter:\n\nif (exist('idx', 'var'));\n  idx = idx + 1;\nelse;\n  idx = 1;\nend;\n",
            "VERSION                   (idx, [1: 14])  = 'Serpent 2.1.32' ;",
            f"BURNUP                    (idx, [1:  2])  = [ {burnup:.5E} {1.001 * burnup:.5E} ];",
            f"BURN_DAYS                 (idx, 1)        =  {days:.5E} ;",
            "ADJ_MEULEKAMP_LAMBDA      (idx, [1:   2]) = [  4.00000E-01 0.10273 ];",
            f"GC_UNIVERSE_NAME          (idx, [1:  1])  = '{universe}' ;",
            "MACRO_E                   (idx, [1:   3]) = [  1.00000E+37  6.25000E-07  0.00000E+00 ];",
            *(
                f"{name:<26}(idx, [1: {2 * len(means):3}]) = [ {_append_errors(means)} ];"
                for name, means in build_serpent_variables(scale).items()
            ),
        ]
    return "\n".join([*lines, ""])


def build_serpent_branches(
    runs: Sequence[tuple[str, float, float]], has_errors: bool = False, omitted: Sequence[str] = ()
) -> str:
    """Return a .coe file of universe "u". Each run is its branch names, a burnup and a scale."""
    lines, format_values = [], _append_errors if has_errors else format_numbers
    for number, (branch, burnup, scale) in enumerate(runs, 1):
        variables = {
            name: means for name, means in build_serpent_variables(scale).items() if name not in omitted
        }
        lines += [
            f"{number} {len(runs)} {number} {len(runs)} 1\n{len(branch.split())} {branch}",
            f"3 VERSION 2.1.32 DATE 21/04/19 TIME 13:55:34\n{burnup:g} 1 1",
            f"u {len(variables) + 1}\nINF_REP_TIME 0",
            *(f"{name} {len(means)} {format_values(means)}" for name, means in variables.items()),
        ]
    return "\n".join([*lines, ""])
