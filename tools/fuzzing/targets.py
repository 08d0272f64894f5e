"""Seed inputs, file builder and entry point of each parser in this project.

Checksums and HDF5's own structure would reject nearly every mutation before parsing. For those formats the
fuzzer mutates a plain msgpack tree of the contents, from which a well-formed file is then built.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import msgpack
import numpy as np

from tools.support import library_files as files
from tools.support import state_files
from tools.support.random_library import make_random_library
from tools.support.related_libraries import build_blends, build_few_group_library
from xsarchive import examples
from xsarchive.api.footprint import Footprint
from xsarchive_formats.archive.reader import NEURAL_MODELS, Archive
from xsarchive_formats.archive.writer import write_archive
from xsarchive_formats.codecs.neural.network import NetworkModel
from xsarchive_formats.container.header import compress_header
from xsarchive_formats.container.sections import MAGIC, VERSION, read_container
from xsarchive_formats.data.library import Library
from xsarchive_formats.readers.merge import read_library
from xsarchive_formats.writers.dispatch import write_library
from xsarchive_runtime.problem.problem import Problem
from xsarchive_training.bounded import write_bounded

TEST_DIRECTORY = Path(__file__).resolve().parents[2] / "tests"
PROBLEMS = [
    """title = "a sphere"
[materials.fuel]
temperature = 296
state = { burnup = 12.0 }
composition = { U235 = 0.03, H1 = 4e-2 }
[geometry]
kind = "sphere"
left = "reflective"
right = "vacuum"
inflow = { right = [1, 0] }
regions = [{ material = "fuel", width = 1.5, cells = 15, source = 1 },
           { material = "void", width = 1, cells = 2 }]
[solver]
angles = 8
legendre_order = 0
tolerance = 1e-6
""",
    """[materials.f]
composition = { fuel = 1 }
source = [1.0, 0.5]
[geometry]
kind = "xy"
left = "reflective"
right = "vacuum"
bottom = "vacuum"
top = "reflective"
map = ["L p", "f p"]
columns = [{ width = 2.5, cells = 4 }, { width = 1.26, cells = 2 }]
rows = { width = 1.26, cells = 4 }
[geometry.legend]
p = { radii = [0.5], materials = ["f", "void"] }
L = { map = ["p f", "f p"] }
""",
]


class FuzzTarget(NamedTuple):
    generate_seeds: Callable[[Path], Iterator[bytes]]  # takes the path of a temporary file
    build_file: Callable[[bytes], bytes]  # the file for one input
    parse_file: Callable[[Path], None]


def read_every_entry(path: Path) -> None:
    library = read_library(path, average_angles=True)
    for name, info in library.entries.items():
        for state in range(info.state_count):
            library.read(name, state)


def round_trip_problem(path: Path) -> None:
    problem = Problem.from_file(path)
    assert Problem.from_dict(problem.to_dict()).to_dict() == problem.to_dict()


def decode_archive(path: Path) -> None:
    archive = Archive(path)
    str(Footprint.from_archive(archive))
    archive.edges  # noqa: B018
    for name, info in archive.entries.items():
        for state in range(info.state_count):
            archive.load_operators(name, state, info.order)
    for section in archive.get_sections("network"):
        NetworkModel.from_section(section, archive.groups)
    if archive.model not in NEURAL_MODELS:
        read_every_entry(path)


def write_sample_libraries(format: str, temporary_path: Path) -> Iterator[Path]:
    delayed = read_library(files.write_file(temporary_path.with_name("fuel.xs"), files.OPENSN))
    plain = make_random_library(groups=3)
    for library in (delayed, plain.with_entries([plain.get_entry("fuel")])):
        write_library(temporary_path, library, format)
        yield temporary_path


def generate_opensn_seeds(temporary_path: Path) -> Iterator[bytes]:
    yield files.OPENSN.encode()
    yield from (path.read_bytes() for path in write_sample_libraries("opensn", temporary_path))


def make_isotxs_seed_generator(*forms: str) -> Callable[[Path], Iterator[bytes]]:
    layouts = [("standard", 1), ("njoy", 2)]
    return lambda _: (
        files.build_isotxs_file([files.NUCLIDE] * 2, *layout, form) for layout in layouts for form in forms
    )


def generate_gendf_seeds(temporary_path: Path) -> Iterator[bytes]:
    extra_sections = {
        (3, 455): files.NU_DELAYED,
        (5, 455): files.DELAYED_SPECTRA,
        (6, 221): files.FREE_GAS[None],
    }
    second_temperature_sections = {(3, 1): [files.TOTAL, files.TOTAL], (6, 221): files.FREE_GAS[None]}
    yield files.build_gendf_tape([(9228, 92235, 300, files.SECTIONS)]).encode()
    yield files.build_gendf_tape(
        [
            (9228, 92235, 300, files.SECTIONS | extra_sections),
            (9228, 92235, 600, second_temperature_sections),
        ],
        (1e10, 5),
    ).encode()


def generate_matxs_seeds(temporary_path: Path) -> Iterator[bytes]:
    first = (
        "nscat",
        300,
        1e10,
        files.VECTORS | {"nudel": files.NU_DELAYED, "chid": files.CHI},
        files.MATRICES,
    )
    thermal: list[tuple[Any, ...]] = [
        ("ntherm", temperature, 1e10, {}, {"free": files.FREE_GAS}) for temperature in (300, 600)
    ]
    yield files.build_matxs_file([first]).encode()
    yield files.build_matxs_file(
        [first, ("nscat", 600, 1e10, files.VECTORS, {"nelas": files.ELASTIC}), *thermal]
    ).encode()


def generate_isoxml_seeds(temporary_path: Path) -> Iterator[bytes]:
    dense, banded = (state_files.build_isoxml_reactions(is_banded=is_banded) for is_banded in (False, True))
    build_block, build_file = state_files.build_isoxml_block, state_files.build_isoxml_file
    yield build_file({"Tfuel": [300, 900], "Rod": [1]}, [build_block(dense), build_block(banded)]).encode()
    isotopes = build_block(banded, name="a") + build_block({"Removal": "<Removal>1 1</Removal>"}, name="b")
    yield build_file(
        {"x": [1]}, [isotopes], build_block({"DNPlambda": dense["DNPlambda"]}, "Librarywise")
    ).encode()
    yield build_file({}, [build_block(dense, "Tablewise")]).encode()


def generate_serpent_results_seeds(temporary_path: Path) -> Iterator[bytes]:
    yield state_files.build_serpent_results([("a", 0, 0, 1), ("a", 5, 90, 2)]).encode()
    branch = "COEF_IDX (idx, [1: 2]) = [ 1 1 ];\nCOEF_BRANCH (idx, 1) = 1 ;\n"
    yield (state_files.build_serpent_results([("a", 0, 0, 1)]) + branch).encode()


def generate_serpent_branches_seeds(temporary_path: Path) -> Iterator[bytes]:
    omitted = [f"INF_SP{order}" for order in range(2, 8)]
    for has_errors, runs in (
        (False, [("f1 nom", 0, 1), ("f2 nom", 0, 2)]),
        (True, [("nom", 0, 1), ("B9", -3, 0)]),
    ):
        yield state_files.build_serpent_branches(runs, has_errors, omitted).encode()


def read_state_table(temporary_path: Path) -> Library:
    content = next(generate_isoxml_seeds(temporary_path))
    return read_library(files.write_file(temporary_path.with_name("states.xml"), content))


def generate_npz_seeds(temporary_path: Path) -> Iterator[bytes]:
    def iterate_files() -> Iterator[Path]:
        yield from write_sample_libraries("npz", temporary_path)
        write_library(temporary_path, read_state_table(temporary_path), "npz")
        yield temporary_path

    for path in iterate_files():
        yield path.read_bytes()
        with zipfile.ZipFile(path) as bundle:
            yield msgpack.packb({name: bundle.read(name) for name in bundle.namelist()})


def build_npz(encoded: bytes) -> bytes:
    if encoded.startswith(b"PK"):
        return encoded
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as bundle:
        for name, content in msgpack.unpackb(encoded).items():
            bundle.writestr(name, content)
    return stream.getvalue()


def generate_openmc_seeds(temporary_path: Path) -> Iterator[bytes]:
    def encode_value(value: Any) -> list[Any]:
        array = np.asarray(value.encode() if isinstance(value, str) else value)
        return [array.dtype.str, array.shape, array.tobytes()]

    def encode_node(node: Any) -> Any:
        if isinstance(node, h5py.Dataset):
            return encode_value(node[()])
        return {f"@{key}": encode_value(value) for key, value in node.attrs.items()} | {
            k: encode_node(v) for k, v in node.items()
        }

    def pack_file(path: Path) -> bytes:
        with h5py.File(path) as root:
            return msgpack.packb(encode_node(root))

    yield from map(pack_file, write_sample_libraries("openmc", temporary_path))
    vectors = {name: np.ones((2, 1, 2)) for name in ("total", "nu-fission", "chi")}
    datasets = vectors | {"beta": np.full((2, 1, 3), 0.01), "scatter": np.ones((2, 1, 2, 2, 3))}
    for form in ("histogram", "tabular"):
        layout: dict[str, Any] = {
            "representation": "angle",
            "num_polar": 2,
            "num_azimuthal": 1,
            "scatter_format": form,
            "order": 3,
        }
        yield pack_file(files.write_openmc_file(temporary_path, datasets, (300, 600), 3, **layout))


def build_openmc(encoded: bytes) -> bytes:
    def populate_group(group: Any, tree: dict[str, Any]) -> None:
        for key, value in tree.items():
            if isinstance(value, dict):
                populate_group(group.create_group(key), value)
            else:
                owner = group.attrs if key.startswith("@") else group
                owner[key.removeprefix("@")] = np.frombuffer(value[2], value[0]).reshape(value[1])

    with h5py.File(stream := io.BytesIO(), "w") as root:
        populate_group(root, msgpack.unpackb(encoded))
    return stream.getvalue()


def generate_archive_seeds(temporary_path: Path) -> Iterator[bytes]:
    def iterate_archives() -> Iterator[Path]:
        uranium = read_library(examples.library("uh3-87"), select=["U235", "U238"]).truncate_moments(0)
        for write, library in (
            (write_archive, make_random_library(groups=3)),
            (
                write_archive,
                read_library(files.write_file(temporary_path.with_name("fuel.xs"), files.OPENSN)),
            ),
            (write_archive, read_state_table(temporary_path)),
            (write_bounded, make_random_library(groups=20)),
            (write_bounded, build_few_group_library(8, 2)),
            (write_bounded, build_blends(uranium, ["U235", "U238"], np.column_stack([range(1, 9), [8] * 8]))),
            (write_bounded, read_library(examples.library("uh3-87"), select=["U235"]).truncate_moments(1)),
        ):
            write(temporary_path, library)
            yield temporary_path
        yield from TEST_DIRECTORY.rglob("*.djx")

    for path in iterate_archives():
        container = read_container(path)
        for is_decompressed in (True, False):
            sections = []
            for section in container.sections:
                arrays = {
                    key: [record.dtype, record.shape, "raw", section.read_array(key, record.shape).tobytes()]
                    if is_decompressed
                    else [*record[:3], section.read_bytes(key)]
                    for key, record in section.records.items()
                }
                sections.append(
                    {key: getattr(section, key) for key in ("kind", "name", "meta", "memory", "requires")}
                    | {"arrays": arrays}
                )
            yield msgpack.packb({"meta": container.meta, "sections": sections})


def build_archive(encoded: bytes) -> bytes:
    tree, payload = msgpack.unpackb(encoded), []
    for section in tree["sections"]:
        for record in section["arrays"].values():
            payload.append(record.pop())
            record += [len(payload[-1]), zlib.crc32(payload[-1])]
    if "records" in tree["meta"]:
        for section in tree["sections"]:
            section["bytes"] = sum(record[-2] for record in section["arrays"].values())
            section["arrays"] = msgpack.packb(section["arrays"])
        version, header = VERSION, compress_header(msgpack.packb(tree))
    else:
        version, header = (1, 0), msgpack.packb(tree)
    prefix = struct.pack("<8sHHI", MAGIC, *version, len(header)) + header
    return b"".join([prefix, struct.pack("<I", zlib.crc32(prefix)), *payload])


TARGETS = {
    "opensn": FuzzTarget(generate_opensn_seeds, bytes, read_every_entry),
    "gendf": FuzzTarget(generate_gendf_seeds, bytes, read_every_entry),
    "matxs": FuzzTarget(generate_matxs_seeds, bytes, read_every_entry),
    "isotxs": FuzzTarget(make_isotxs_seed_generator("<i", ">q"), bytes, read_every_entry),
    "armi": FuzzTarget(make_isotxs_seed_generator("text"), bytes, read_every_entry),
    "isoxml": FuzzTarget(generate_isoxml_seeds, bytes, read_every_entry),
    "serpent-results": FuzzTarget(generate_serpent_results_seeds, bytes, read_every_entry),
    "serpent-branches": FuzzTarget(generate_serpent_branches_seeds, bytes, read_every_entry),
    "npz": FuzzTarget(generate_npz_seeds, build_npz, read_every_entry),
    "openmc": FuzzTarget(generate_openmc_seeds, build_openmc, read_every_entry),
    "problem": FuzzTarget(lambda _: map(str.encode, PROBLEMS), bytes, round_trip_problem),
    "archive": FuzzTarget(generate_archive_seeds, build_archive, decode_archive),
}
