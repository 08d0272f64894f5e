import pytest

import xsarchive
from xsarchive import examples
from xsarchive.parallel.isolation import disable_isolation


@pytest.fixture(scope="session", autouse=True)
def train_in_this_process():
    """Import TensorFlow once, instead of in a child process for each training run."""
    with disable_isolation():
        yield


@pytest.fixture(scope="session")
def matrices():
    return xsarchive.open(examples.library("uh3-87"))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("neural") / "flux.zarr"
    problems = [examples.problem(name) for name in examples.problem_names("uh3-87/train")]
    xsarchive.collect(examples.library("uh3-87"), problems, path, variations=25, legendre_order=3, jobs=1)
    return path


@pytest.fixture(scope="session", params=["ae-djinn", "djinn"])
def archive(request, dataset):
    path = dataset.with_name(f"{request.param}.djx")
    xsarchive.train(dataset, path, model=request.param, preset="quick")
    return xsarchive.open(path)
