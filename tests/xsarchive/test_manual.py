"""The manual's examples run, its command reference matches the program, and its links resolve."""

import doctest
import re
import shlex
from pathlib import Path

import click
import pytest

from helpers.commands import run_command
from helpers.support import REPOSITORY
from xsarchive.cli import COMMANDS, commands, train

DOCS_DIRECTORY = REPOSITORY / "docs"
MANUAL_PAGES = sorted(DOCS_DIRECTORY.rglob("*.md"))
ROOT_PAGES = [REPOSITORY / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
LONG_OPTION = re.compile(r"--[a-z][a-z-]*")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["user-guide/tutorial.md", "reference/python-api.md"])
def test_examples_run_and_print_the_documented_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = CODE_BLOCK.findall((DOCS_DIRECTORY / page).read_text(encoding="utf-8"))
    assert len(blocks) > 5
    namespace = {}
    for language, block in blocks:
        if language == "toml":
            Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
        elif language == "python":
            exec(compile(block, page, "exec"), namespace)
        else:
            for line, expected in re.findall(r"^\$ xsarchive (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
                actual = run_command(*shlex.split(line)).stdout
                flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
                assert doctest.OutputChecker().check_output(expected, actual, flags), f"{line}\n{actual}"


def get_long_options(command):
    subcommands = command.commands.values() if isinstance(command, click.Group) else [command]
    parameters = [parameter for subcommand in subcommands for parameter in subcommand.params]
    return {option for parameter in parameters for option in parameter.opts if option.startswith("--")}


@pytest.mark.parametrize("name", COMMANDS)
def test_command_reference_lists_exactly_the_actual_options(name):
    text = (DOCS_DIRECTORY / "reference" / "commands.md").read_text(encoding="utf-8")
    shared_section, *sections = re.split(rf"^## (?:{'|'.join(COMMANDS)})$", text, flags=re.MULTILINE)
    documented = set(LONG_OPTION.findall(dict(zip(COMMANDS, sections, strict=True))[name])) - {"--help"}
    actual = get_long_options(commands.get_command(None, name))
    assert documented <= actual
    help_only = get_long_options(train.run_train) if name in ("convert", "train") else set()
    assert actual <= documented | help_only | set(LONG_OPTION.findall(shared_section))


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def find_relative_links(page):
    """Return the target path and the anchor, which may be empty, of each relative link in `page`."""
    links = re.findall(r"\]\((?!https?://)([^)#\s]*)#?([^)\s]*)\)", read_prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", ROOT_PAGES + MANUAL_PAGES, ids=lambda page: page.relative_to(REPOSITORY).as_posix()
)
def test_relative_links_resolve(page):
    broken_links = [
        f"{target}#{anchor}"
        for target, anchor in find_relative_links(page)
        if not target.exists() or (anchor and anchor not in find_anchors(target))
    ]
    assert broken_links == []


def test_index_links_to_every_page():
    index = DOCS_DIRECTORY / "index.md"
    linked_pages = {target for target, _ in find_relative_links(index)}
    assert set(MANUAL_PAGES) - linked_pages == {index}
