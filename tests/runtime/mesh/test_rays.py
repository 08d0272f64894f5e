"""The uncollided flux along closed rays, against analytic escape probabilities and conservation laws."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xsarchive_runtime.mesh.rays import compute_uncollided_flux, trace_rays
from xsarchive_runtime.problem.geometry_1d import Geometry, Region
from xsarchive_runtime.problem.geometry_xy import Lattice, Pin, Span, XYGeometry

TOTALS = np.array([0.02, 0.3, 2, 20, 1e4])  # 1/cm
_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(400)
POINTS, WEIGHTS = (1 + _POINTS) / 2, _WEIGHTS / 2


def build_layers(kind, right, *widths, left="reflective"):
    return Geometry(kind, left, right, [Region("m", width, 1) for width in widths])


def build_rectangle(map_text, width, height, legend=None, vacuum=()):
    sides = ["vacuum" if side in vacuum else "reflective" for side in ("left", "right", "bottom", "top")]
    columns = [Span(value, 1) for value in width] if isinstance(width, list) else Span(width, 1)
    return XYGeometry(*sides, map_text, columns, Span(height, 1), legend or {})


def compute_escape(geometry, other_totals):
    """Return the probability that a neutron born in zone 0, whose total is `TOTALS`, leaves it for good."""
    total = np.array([TOTALS, *(np.full(len(TOTALS), value) for value in other_totals)])
    sources = np.zeros((1, *total.shape))
    sources[0, 0] = 1
    return (
        1
        - TOTALS * compute_uncollided_flux(trace_rays(geometry, np.arange(len(total))), total, sources)[0, 0]
    )


def compute_exact_escape(kind):
    """Average (1 - exp(-sigma l)) / (sigma mean l) over the chords l of a body of half-width 1 cm."""
    if kind == "slab":
        chords, weights = 2 / POINTS, POINTS * WEIGHTS
    elif kind == "sphere":
        chords, weights = 2 * POINTS, POINTS * WEIGHTS
    else:
        cosines = np.cos(np.pi / 2 * POINTS)
        chords, weights = (
            np.outer(2 * cosines, 1 / cosines),
            np.outer(cosines * WEIGHTS, cosines**2 * WEIGHTS),
        )
    return np.array(
        [(weights * -np.expm1(-total * chords)).sum() / (total * weights * chords).sum() for total in TOTALS]
    )


@pytest.mark.parametrize("kind", ["slab", "cylinder", "sphere"])
def test_escape_from_a_bare_body(kind):
    np.testing.assert_allclose(
        compute_escape(build_layers(kind, "vacuum", 1), []), compute_exact_escape(kind), 5e-3
    )
    black = compute_escape(build_layers(kind, "reflective", 1, 1), [1e6])
    np.testing.assert_allclose(black, compute_exact_escape(kind), 2e-2)


def test_escape_from_a_pin_in_a_black_cell():
    geometry = build_rectangle("p", 2.5, 3.1, {"p": Pin([1.0], ["fuel", "water"])})
    np.testing.assert_allclose(compute_escape(geometry, [1e8]), compute_exact_escape("cylinder"), 5e-3)


@pytest.mark.parametrize("right", ["reflective", "vacuum"])
@pytest.mark.parametrize("height", [1e-6, 0.9, 1e7])
def test_plates_in_x_y_equal_the_slab(right, height):
    geometry = build_rectangle("fuel water", [0.3, 0.5], height, vacuum=["right"] * (right == "vacuum"))
    expected = compute_escape(build_layers("slab", right, 0.3, 0.5), [1.5])
    np.testing.assert_allclose(compute_escape(geometry, [1.5]), expected, 1e-2)


def test_lattice_equals_its_cell_and_vacuum_raises_the_escape():
    legend = {"p": Pin([0.41, 0.475], ["fuel", "clad", "water"]), "L": Lattice(["p p p"] * 3)}
    expected = compute_escape(build_rectangle("p", 1.26, 1.26, legend), [0.3, 1.1])
    lattice = compute_escape(build_rectangle("L L", 3.78, 3.78, legend), [0.3, 1.1])
    np.testing.assert_allclose(lattice, expected, 5e-3)
    for side in ("left", "top"):
        assert (
            compute_escape(build_rectangle("L L", 3.78, 3.78, legend, [side]), [0.3, 1.1]) > lattice
        ).all()


@given(
    st.sampled_from(["slab", "cylinder", "sphere"]),
    st.lists(st.tuples(st.floats(1e-3, 30), st.sampled_from([0, 0.01, 1, 300])), min_size=1, max_size=40),
)
def test_collisions_conserve_neutrons_and_are_reciprocal(kind, layers):
    widths, total = np.transpose([*layers, (1, 1)])
    rays = trace_rays(build_layers(kind, "reflective", *widths), np.arange(len(total)))
    flux = compute_uncollided_flux(rays, total[:, None], np.eye(len(total))[..., None])[..., 0]
    np.testing.assert_allclose(np.maximum(total, 1e-9) @ flux, 1, 1e-6)
    integrals = flux * rays.compute_volumes(len(total))
    np.testing.assert_allclose(integrals, integrals.T, 1e-5, 1e-9 * integrals.max())
