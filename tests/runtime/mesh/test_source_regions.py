"""Source regions and tracks reproduce the exact geometry."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xsarchive_runtime.mesh.source_regions import Sizing, UnitGrid
from xsarchive_runtime.mesh.tracks import build_track_rule, trace_tracks
from xsarchive_runtime.problem.geometry_xy import Lattice, Pin, Span, XYGeometry
from xsarchive_runtime.transport.moc.basis import build_bases

# Lattices of 2 x 2 and 3 x 1 pins, whose grid lines cut each other's circles and the large pin.
GEOMETRY = XYGeometry(
    *["vacuum"] * 4,
    map=["A B", "L w"],
    columns=[Span(3.0), Span(4.5)],
    rows=[Span(2.0), Span(2.5)],
    legend={
        "A": Lattice(["pp", "pp"]),
        "B": Lattice(["ppp"]),
        "p": Pin([0.3, 0.302, 0.5], ["fuel", "gap", "clad", "w"]),
        "L": Pin([1.2], ["fuel", "w"]),
    },
)
EXPECTED_VOLUMES = {
    "fuel": np.pi * (7 * 0.3**2 + 1.2**2),
    "gap": 7 * np.pi * (0.302**2 - 0.3**2),
    "clad": 7 * np.pi * (0.5**2 - 0.302**2),
}


@pytest.mark.slow
@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.floats(0.01, 1.56), st.floats(-0.2, 0.2), st.floats(-0.1, 0.1), st.floats(0.05, 0.4))
def test_tracks_integrate_the_area_and_the_centroid_of_a_disc(azimuth, x, y, radius):
    rule = build_track_rule(16)
    tracks = trace_tracks((1.2, 1.0, x, y), np.array([radius]), np.cos(azimuth), np.sin(azimuth), rule)
    areas, is_inside = tracks.segments[:, 2] * tracks.segments[:, 3], tracks.rings == 0
    assert areas.sum() == pytest.approx(1.2, rel=1e-9)
    assert areas[is_inside].sum() == pytest.approx(np.pi * radius**2, rel=1e-4)
    centroid = np.average(tracks.segments[is_inside, :2], axis=0, weights=areas[is_inside])
    assert centroid == pytest.approx([x, y], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("width", [np.inf, 0.6])
def test_regions_have_the_exact_volume_of_each_material(width):
    widths = dict.fromkeys(GEOMETRY.materials, width)
    blocks = UnitGrid(GEOMETRY).build_blocks(Sizing(widths, widths, np.inf, 2.0, 8, 1))
    bases = build_bases(blocks.shapes, 2)
    volumes = dict(
        zip(
            GEOMETRY.materials,
            np.bincount(blocks.region_material, bases.volumes[blocks.region_ring]),
            strict=True,
        )
    )
    assert volumes == pytest.approx(
        EXPECTED_VOLUMES | {"w": 7.5 * 4.5 - sum(EXPECTED_VOLUMES.values())}, rel=1e-7
    )
    assert bases.node_fractions.min() > 0
    np.testing.assert_allclose(bases.node_fractions.sum(axis=1), 1)


def test_outlines_are_the_interfaces_between_different_materials():
    legend = {"p": Pin([0.2, 0.3], ["fuel", "w", "w"])}
    geometry = XYGeometry(*["vacuum"] * 4, ["p w", "w steel"], [Span(1.0), Span(2.0)], Span(1.5), legend)
    segments, circles = UnitGrid(geometry).find_outlines()
    assert segments.tolist() == [[1, 0, 1, 1.5], [1, 1.5, 3, 1.5]]
    assert circles.tolist() == [[0.5, 2.25, 0.2]]
