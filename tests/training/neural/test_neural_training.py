"""`train`: Keras against the runtime, repeatability, accuracy, and irregular libraries."""

from dataclasses import replace

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_expecting_error, run_json, write_inputs
from helpers.support import VERSION_1_FIXTURES
from tools.support.random_library import make_random_library
from xsarchive_formats.data.library import CrossSections, Entry
from xsarchive_runtime.operators.network import Network
from xsarchive_training.datasets.reader import Dataset
from xsarchive_training.neural.fine_tuning import ShapeModel
from xsarchive_training.neural.fitting import ModelFitter
from xsarchive_training.neural.search import search_settings
from xsarchive_training.neural.settings import TrainSettings
from xsarchive_training.neural.tasks import plan_tasks

pytestmark = pytest.mark.slow

VERSION_1 = VERSION_1_FIXTURES / "flux.zarr"
SHORT_TRAINING = {"steps": 100, "samples": 256, "depth": 2}


def make_first_task(path, **settings):
    dataset = Dataset(path)
    return next(
        plan_tasks(dataset, dataset.archive.library(), TrainSettings.create(**SHORT_TRAINING | settings))
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"trees": 3, "depth": 4},
        {"model": "djinn", "transform": "log", "trees": 2},
        {"transform": "min-max", "labelled": False, "latent": 5},
        {"preset": "paper", "hidden": 13, "latent": 7, "epochs": 150},
        {"preset": "paper", "hidden": 13, "latent": 7},
        {"preset": "paper", "model": "djinn"},
    ],
)
def test_the_runtime_forward_pass_equals_that_of_keras(settings):
    rng, task = np.random.default_rng(0), make_first_task(VERSION_1, rounding=0, **settings)
    fitter = ModelFitter(task, np.array([0, 5, 16, 24]), rng, lambda completed_count, total: None)
    pipeline, examples = fitter.initialise_pipeline(), task.draw_examples(27, rng)
    batch = fitter.shape_transform.build_batch(examples)
    expected = (
        np.asarray(ShapeModel(pipeline, fitter.shape_transform)(batch.inputs, batch.labels))
        * fitter.shape_transform.source_scale
    )
    actual = Network(fitter.export_model(pipeline)).predict_shapes(1e5 * examples.flux, examples.labels)
    assert np.ptp(expected, axis=0).max() > 1e-3
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_an_interrupted_run_resumes_to_the_same_bytes(tmp_path):
    def raise_interrupt(stage, completed_count, total):
        if stage.startswith("training fission"):
            raise KeyboardInterrupt

    xsarchive.train(VERSION_1, tmp_path / "whole.djx", **SHORT_TRAINING)
    with pytest.raises(KeyboardInterrupt):
        xsarchive.train(VERSION_1, tmp_path / "cut.djx", progress=raise_interrupt, **SHORT_TRAINING)
    assert not (tmp_path / "cut.djx").exists()
    (tmp_path / "other.djx.partial").write_bytes((tmp_path / "cut.djx.partial").read_bytes())
    assert xsarchive.train(VERSION_1, tmp_path / "cut.djx", **SHORT_TRAINING)["resumed_models"] == 2
    assert xsarchive.train(VERSION_1, tmp_path / "other.djx", seed=1, **SHORT_TRAINING)["resumed_models"] == 0
    uninterrupted, resumed, other = (
        (tmp_path / f"{name}.djx").read_bytes() for name in ("whole", "cut", "other")
    )
    assert uninterrupted == resumed != other and not list(tmp_path.glob("*.partial"))
    k = xsarchive.solve(tmp_path / "whole.djx", VERSION_1_FIXTURES / "djinn.toml").k
    assert k == pytest.approx(np.load(VERSION_1_FIXTURES / "neural-answers.npz")["matrices/k"], abs=25e-5)


def test_accuracy_failure_writes_no_file(tmp_path):
    message = run_expecting_error(
        "train", VERSION_1, "-o", tmp_path / "a.djx", "--steps", 5, "--accuracy", 1e-4, status=3
    )
    assert "above the accuracy of 0.0001 pcm" in message and not list(tmp_path.iterdir())


def test_unrelated_file_at_the_checkpoint_path_is_preserved(tmp_path):
    (tmp_path / "a.djx.partial").write_text("mine")
    assert "exists and cannot be used" in run_expecting_error("train", VERSION_1, "-o", tmp_path / "a.djx")
    assert (tmp_path / "a.djx.partial").read_text() == "mine"


def test_the_paper_preset_is_the_published_design(tmp_path):
    run_command(
        "train", VERSION_1, "-o", tmp_path / "a.djx", "--preset", "paper", "--steps", 2, "--samples", 128
    )
    store = xsarchive.open(tmp_path / "a.djx")
    fuel = store.material({"U235": 0.005, "U238": 0.02, "H1": 0.08})
    scatter, fission = (
        fuel.get_operator(operator).neural.network.model for operator in ("scatter", "fission")
    )
    assert (scatter.transform, fission.transform) == ("cube-root", "min-max")
    assert [len(layer.bias) for layer in scatter.encoder + scatter.decoder] == [300, 150, 300, 24]
    assert [layer.activation for layer in scatter.decoder] == ["relu", "sigmoid"]
    assert scatter.bands.tolist() == fission.bands.tolist() == [0, 24]
    assert not any(term.matrix.to_dense().any() for term in fuel.scatter[0].exact)
    assert len(store.source.get_sections("network")) == 3


def test_a_draw_reads_no_more_of_a_dataset_than_it_needs(dataset, monkeypatch):
    task, chunks, read = make_first_task(dataset), [], Dataset.read_chunk
    monkeypatch.setattr(Dataset, "read_chunk", lambda self, chunk: chunks.append(chunk) or read(self, chunk))
    assert len(task.draw_examples(64, np.random.default_rng(0)).flux) == 64
    assert len(chunks) <= 3 < task.dataset.chunk_count / 4


@pytest.mark.parametrize("required_capacity", [20, 100, 10**9])
def test_the_search_ends_on_a_usable_archive_that_no_step_improves(required_capacity):
    class FakeOutcome:
        def __init__(self, settings):
            self.settings, self.is_usable = settings, settings.latent * settings.bands >= required_capacity
            self.size = 3 * settings.latent + settings.bands + settings.trees * settings.depth

    best = search_settings(TrainSettings(latent=8, bands=8, trees=2, depth=4), 64, FakeOutcome)
    assert best.is_usable == (required_capacity < 10**9)
    if best.is_usable:
        assert (best.settings.trees, best.settings.depth) == (1, 2)
        assert best.settings.latent * best.settings.bands < 2 * required_capacity


def test_a_search_records_its_trials_and_writes_the_smallest(tmp_path):
    arguments = (
        "--search",
        "--accuracy",
        60,
        "--steps",
        20,
        "--samples",
        128,
        "--latent",
        2,
        "--bands",
        2,
        "--depth",
        2,
    )
    outcome = run_json("train", VERSION_1, "-o", tmp_path / "a.djx", *arguments)
    best = min((trial for trial in outcome["search"] if trial["usable"]), key=lambda trial: trial["bytes"])
    assert len(outcome["search"]) > 1 and outcome["validation"]["k_pcm"] == best["k_pcm"] <= 60
    assert [outcome["settings"][name] for name in ("latent", "bands")] == [best["latent"], best["bands"]]


def test_one_model_covers_temperatures_and_reflectors_with_irregular_data(tmp_path):
    """The fuel has negative transfers, one reflector only absorbs, and one entry has no density."""
    write_inputs(tmp_path)
    libraries = [make_random_library(seed, groups=20, order=0) for seed in (0, 1)]
    fuel, water = ([library.read(name) for library in libraries] for name in ("fuel", "water"))
    for state in fuel:
        state.scatter[0, 1, 9] = state.nu_fission[3, 17] = -1e-3
    absorber = CrossSections(np.full(20, 0.2), np.zeros((1, 20, 20)))
    entries = [
        Entry.from_states("fuel", fuel, [300, 900]),
        Entry.from_states("water", water, [300, 900]),
        Entry.from_states("poison", [absorber]),
        Entry.from_states("absent", fuel[:1]),
    ]
    library, base = libraries[0].with_entries(entries), xsarchive.Problem.from_file(tmp_path / "slab.toml")

    def make_problem_at(temperature):
        materials = {
            name: replace(mixture, temperature=temperature) for name, mixture in base.materials.items()
        }
        regions = [*base.geometry.regions, xsarchive.Region("poison", 1.0, 4)]
        materials["poison"] = xsarchive.Mixture({"poison": 1.0, "absent": 0.0})
        return replace(base, materials=materials, geometry=replace(base.geometry, regions=regions))

    xsarchive.collect(
        library, [make_problem_at(300), make_problem_at(900)], tmp_path / "a.zarr", variations=30, jobs=1
    )
    for share, first in (("kind", "water + poison"), ("entries", "poison")):
        outcome = xsarchive.train(
            tmp_path / "a.zarr", tmp_path / "a.djx", share=share, steps=500, samples=1024
        )
        assert outcome["trained_on"]["models"][0] == f"scatter in {first}"
        actual, expected = (
            xsarchive.solve(source, make_problem_at(555)).k for source in (tmp_path / "a.djx", library)
        )
        assert actual == pytest.approx(expected, abs=25e-5)


@pytest.mark.parametrize("model", ["ae-djinn", "djinn"])
def test_a_transport_corrected_diagonal_stays_negative(tmp_path, model):
    write_inputs(tmp_path)
    plain = make_random_library(groups=20, order=0)
    water = plain.read("water")
    correction = water.scatter[0].diagonal() + 0.2 * (water.total - water.scatter[0].diagonal())
    corrected = replace(water, total=water.total - correction, scatter=water.scatter - np.diag(correction))
    library = plain.with_entries([plain.get_entry("fuel"), Entry.from_states("water", [corrected])])
    problem = tmp_path / "slab.toml"
    xsarchive.collect(library, [problem], tmp_path / "a.zarr", variations=20, jobs=1)
    xsarchive.train(tmp_path / "a.zarr", tmp_path / "a.djx", model=model, steps=400, samples=1024)
    archive = xsarchive.open(tmp_path / "a.djx")
    stored = archive.material({"water": 1.0}).scatter_source(np.eye(20), allow_untrusted=True).diagonal()
    # The networks share each band's rate between its groups, so a little may land on the diagonal.
    assert (stored < 0).all() and stored[-1] == pytest.approx(corrected.scatter[0, -1, -1], rel=1e-3)
    actual, expected = (xsarchive.solve(source, problem).k for source in (archive, library))
    assert actual == pytest.approx(expected, abs=25e-5)
