"""The commands on neural archives, and their handling of untrusted results."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import xsarchive
from helpers.commands import run_command, run_expecting_error, run_json
from helpers.support import VERSION_1_FIXTURES


@pytest.fixture(autouse=True)
def _write_input_files(working_directory):
    shutil.copy(VERSION_1_FIXTURES / "ae-djinn.djx", "neural.djx")
    shutil.copy(VERSION_1_FIXTURES / "ae-djinn.toml", "trusted.toml")
    Path("untrusted.toml").write_text(
        Path("trusted.toml").read_text().replace("H1 = 0.082062", "H1 = 0.0005")
    )


def test_inspect_splits_the_bytes_between_the_parts_of_the_networks():
    summary = run_json("inspect", "neural.djx")
    for component in ("encoder", "djinn", "decoder", "transforms", "scaling"):
        assert min(summary["components"][component].values()) > 0
    djinn = sum(network["components"]["djinn"]["disk_bytes"] for network in summary["networks"])
    assert djinn == summary["components"]["djinn"]["disk_bytes"]
    assert (
        f"k within {summary['provenance']['validation']['k_pcm']:g} pcm"
        in run_command("inspect", "neural.djx").stdout
    )


def test_an_untrusted_result_is_given_only_on_request_and_stays_marked():
    assert run_json("solve", "neural.djx", "trusted.toml")["trusted"]
    assert "--allow-untrusted" in run_expecting_error(
        "solve", "neural.djx", "untrusted.toml", "-o", "untrusted.npz", status=3
    )
    assert not Path("untrusted.npz").exists()
    assert not run_json("solve", "neural.djx", "untrusted.toml", "--allow-untrusted", "-o", "untrusted.npz")[
        "trusted"
    ]
    assert "NOT TRUSTED" in repr(xsarchive.Result.load("untrusted.npz"))
    assert "NOT TRUSTED" in xsarchive.plots.flux("untrusted.npz").get_suptitle()


def test_a_sweep_stores_an_untrusted_k_in_a_separate_array():
    results = xsarchive.sweep(
        "neural.djx", "trusted.toml", "out.zarr", {"fuel.H1": [0.0005, 0.082062]}, jobs=1
    )
    untrusted, trusted = (
        xsarchive.solve("neural.djx", name, allow_untrusted=True)
        for name in ("untrusted.toml", "trusted.toml")
    )
    assert results.status.tolist() == ["untrusted", "ok"]
    np.testing.assert_allclose(results.k, [np.nan, trusted.k], atol=1e-6)
    np.testing.assert_allclose(results["untrusted_k"], [untrusted.k, np.nan], atol=1e-6)
    assert np.isnan(results["region_flux"][0]).all() and results["message"][0] == "; ".join(untrusted.doubts)
    assert xsarchive.plots.sweep(results).legends[0].texts[0].get_text() == "untrusted"


def test_the_figure_of_a_neural_operator_keeps_its_reaction_rates():
    plotted = xsarchive.plots.operator("neural.djx", "U235", fission=True).axes[0].images[0].get_array()
    fuel = xsarchive.open("neural.djx").material({"U235": 1.0, "U238": 1e-12, "H1": 1e-12})
    np.testing.assert_allclose(plotted.filled(0).sum(axis=1), fuel.nu_fission, rtol=1e-5)
