import errno
import stat
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xsarchive_formats.errors import InputError
from xsarchive_formats.support.atomic_write import (
    OutputKind,
    check_output,
    open_atomic_directory,
    open_atomic_path,
    reserve_output,
)


def test_a_replaced_file_keeps_its_permissions_and_its_symbolic_links(tmp_path):
    target, link = tmp_path / "private", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o600)
    link.symlink_to(target)
    with open_atomic_path(link) as temporary_path:
        temporary_path.write_text("new")
        assert target.read_text() == "old"
    assert link.is_symlink() and target.read_text() == "new" and stat.S_IMODE(target.stat().st_mode) == 0o600


@pytest.mark.parametrize("open_atomic", [open_atomic_path, open_atomic_directory])
def test_a_failed_write_leaves_nothing_and_names_the_output(tmp_path, open_atomic):
    with pytest.raises(OSError) as caught, open_atomic(tmp_path / "out") as temporary_path:
        (temporary_path / "part" if temporary_path.is_dir() else temporary_path).write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert caught.value.filename == str(tmp_path / "out") and not list(tmp_path.iterdir())


def test_empty_output_directory_keeps_its_inode(tmp_path):
    inode = tmp_path.stat().st_ino
    with open_atomic_directory(tmp_path) as temporary_path:
        (temporary_path / "file").write_text("text")
    assert tmp_path.stat().st_ino == inode and [path.name for path in tmp_path.iterdir()] == ["file"]


@given(
    st.lists(st.sampled_from([".", "data/..", "alias/..", "data/inner/../.."]), max_size=3),
    st.sampled_from(["data", "alias"]),
)
def test_overlap_with_an_input_is_detected_for_equivalent_paths(tmp_path_factory, redundant_segments, name):
    root = tmp_path_factory.mktemp("paths")
    (root / "data" / "inner").mkdir(parents=True)
    (root / "alias").symlink_to("data")
    directory = "/".join([str(root), *redundant_segments])
    for output, is_directory in (
        (f"{directory}/{name}", True),
        (f"{directory}/{name}/inner/new", False),
        (directory, True),
    ):
        with pytest.raises(InputError, match="the input"):
            check_output(output, [root / "data"], is_directory)
    check_output(f"{directory}/{name}2", [root / "data"])


def test_a_killed_process_releases_its_lock(tmp_path):
    program = (
        "import sys; from xsarchive_formats.support.atomic_write import reserve_output\n"
        "with reserve_output(sys.argv[1]): print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", program, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="another xsarchive run"), open_atomic_path(tmp_path / "out"):
            pass
        holder.kill()
    with open_atomic_path(tmp_path / "out") as temporary_path:
        temporary_path.write_text("new")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_file_of_another_kind_that_appears_during_a_run_is_not_replaced(tmp_path):
    output = tmp_path / "out"
    with reserve_output(output, OutputKind("a result", lambda path: False)):
        output.write_text("a library")
        with pytest.raises(InputError, match="not a result"), open_atomic_path(output) as temporary_path:
            temporary_path.write_text("a result")
    assert output.read_text() == "a library"
