"""Training on plain Zarr and xarray datasets."""

import numpy as np
import pytest
import xarray
import zarr

import xsarchive
from helpers.commands import run_command, run_expecting_error
from xsarchive import examples
from xsarchive_formats.errors import InputError
from xsarchive_training.datasets.external import ExternalDataset
from xsarchive_training.datasets.group_order import check_group_order, compute_imbalances

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(Zarr V3 spec|Consolidated metadata)")]

NAMES = ["U235", "H1"]
FLUX = np.random.default_rng(0).uniform(1, 2, (2, 3, 5))  # [case, cell, group]
DENSITIES = np.array([[0.01, 0.05], [0.02, 0.0]])  # [case, entry]


def read_pairs(path):
    pairs = ExternalDataset(path, ["H1", "U235", "C0"], 5).iterate_samples()
    return sorted((sorted(m.composition.items()), m.temperature, flux.tolist()) for m, flux in pairs)


def make_dataset(**changes):
    variables = {
        "flux": (("case", "cell", "group"), FLUX),
        "composition": (("case", "nuclide"), DENSITIES),
        "nuclide": NAMES,
        "temperature": 296.0,
    }
    return xarray.Dataset({name: value for name, value in (variables | changes).items() if value is not None})


LAYOUTS = {
    "named": make_dataset(),
    "transposed": make_dataset().transpose("group", "nuclide", "case", "cell"),
    "by entry": make_dataset(
        composition=None, nuclide=None, U235=("case", DENSITIES[:, 0]), H1=("case", DENSITIES[:, 1])
    ),
    "attribute": make_dataset(nuclide=None).assign_attrs(entries=NAMES),
    "capitals": make_dataset().rename(flux="Flux", composition="Density", group="Energy"),
}
EXPECTED = [
    ([("H1", 0.05), ("U235", 0.01)], 296.0, FLUX[0].tolist()),
    ([("U235", 0.02)], 296.0, FLUX[1].tolist()),
]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(tmp_path, layout, zarr_format):
    LAYOUTS[layout].to_zarr(tmp_path / "own.zarr", zarr_format=zarr_format)
    assert read_pairs(tmp_path / "own.zarr") == EXPECTED


def test_arrays_without_dimension_names(tmp_path):
    group = zarr.create_group(tmp_path / "own.zarr", attributes={"entries": NAMES, "temperature": 296})
    group["flux"], group["label"] = FLUX, DENSITIES
    assert read_pairs(tmp_path / "own.zarr") == EXPECTED


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"flux": None}, "no array named flux"),
        ({"flux": (("case", "group"), np.ones((2, 4)))}, "4 groups"),
        ({"flux": (("case", "group"), np.full((2, 5), np.nan))}, "non-finite"),
        ({"nuclide": None}, "0 distinct names"),
        ({"composition": None}, "must give densities"),
        ({"composition": (("material", "nuclide"), DENSITIES)}, "dimension material"),
        ({"composition": None, "H1": ("case", [1, 1]), "B10": ("case", [1, 1])}, "B10 is not an entry"),
        ({"composition": (("case", "nuclide"), -DENSITIES)}, "density of"),
    ],
)
def test_an_ambiguous_dataset_is_rejected(tmp_path, changes, message):
    make_dataset(**changes).to_zarr(tmp_path / "own.zarr")
    with pytest.raises(InputError, match=message):
        read_pairs(tmp_path / "own.zarr")


@pytest.mark.parametrize("name", ["uh3-87/train/e05", "uh3-87/train/e25", "pu-618/train/f85"])
def test_the_group_order_is_recognised_in_every_region(name):
    store = xsarchive.open(examples.library(name.partition("/")[0]))
    problem = xsarchive.Problem.from_file(examples.problem(name))
    for region, flux in zip(problem.geometry.regions, examples.reference(name).region_flux, strict=True):
        mixture = problem.materials[region.material]
        material = store.material(mixture.composition, mixture.temperature, 0)
        check_group_order(compute_imbalances(material, flux[None]))
        with pytest.raises(InputError, match="reversed group order"):
            check_group_order(compute_imbalances(material, flux[None, ::-1]))


def test_training_on_a_cut_dataset(tmp_path, dataset):
    cut = xarray.open_zarr(dataset, consolidated=False).isel(sample=slice(0, None, 2)).load().drop_encoding()
    cut.to_zarr(tmp_path / "cut.zarr")
    cut.isel(group=slice(None, None, -1)).to_zarr(tmp_path / "reversed.zarr")
    output = tmp_path / "own.djx"
    options = ["-o", output, "--model", "djinn", "--preset", "quick"]
    library = ["--library", examples.library("uh3-87")]

    assert "--library" in run_expecting_error("train", tmp_path / "cut.zarr", *options)
    assert "reversed group order" in run_expecting_error(
        "train", tmp_path / "reversed.zarr", *options, *library
    )
    run_command("train", tmp_path / "cut.zarr", *options, *library)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut.zarr", "own.djx", "reversed.zarr"]
    name = "uh3-87/train/e15"
    assert xsarchive.solve(output, examples.problem(name)).k == pytest.approx(
        examples.reference(name).k, abs=25e-5
    )
