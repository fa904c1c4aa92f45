import argparse
import inspect
import os
import re
import shlex
import subprocess
import sys

import pytest

import fedbeam
from fedbeam.cli import build_parser
from fedbeam.pipelines.runners.options import parse_options
from tests.support.commands import FEDBEAM
from tests.support.pages import PAGES, ROOT, examples

TFF_AND_SLOW = [pytest.mark.tff, pytest.mark.slow]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("own-plan", "replay", "analytics")),
        *(pytest.param(n, marks=TFF_AND_SLOW) for n in ("tff", "monitoring")),
    ],
)
def test_the_examples_run(name, tmp_path):
    for folder in ("tests", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    path = f"{os.path.dirname(FEDBEAM)}{os.pathsep}{os.environ['PATH']}"
    interpreters = {"sh": ["bash", "-e", "-c"], "python": [sys.executable, "-c"]}
    blocks = examples(ROOT / "docs" / f"{name}.md")
    if name == "monitoring":  # It goes on from the walk-through's run.
        blocks = examples(ROOT / "docs" / "poisoning.md")[:2] + blocks
    # A page's shell blocks share their variables.
    variables = ""
    for language, block in blocks:
        if language in interpreters:
            done = subprocess.run(
                [*interpreters[language], variables + block if language == "sh" else block],
                cwd=tmp_path,
                env={**os.environ, "PATH": path},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, f"{block}\n{done.stderr}"
            variables += "".join(re.findall(r"^[A-Z]+=\S+\n", block, re.MULTILINE))


@each_page
def test_every_command_parses(page):
    """Also those that need a bucket or a fleet, and so cannot run here."""
    text = "".join(block for language, block in examples(page) if language == "sh")
    for line in re.findall(r"^fedbeam ([^>\n]*)", text.replace("\\\n", ""), re.MULTILINE):
        arguments, others = build_parser().parse_known_args(shlex.split(line, comments=True))
        assert "beam_options" in arguments or not others, line
        parse_options(others)


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def command_parsers():
    (commands,) = [a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    return commands.choices


def test_the_reference_names_every_command_and_function():
    text = (ROOT / "docs" / "reference.md").read_text()

    assert [name for name in [*command_parsers(), *fedbeam.__all__] if f"`{name}" not in text] == []


def test_every_flag_is_a_keyword_too():
    functions = {
        "init": [fedbeam.init_run],
        "configure": [fedbeam.configure, fedbeam.init_run],
        "round": [fedbeam.run_round],
        "client": [fedbeam.join, fedbeam.run_device],
    }
    of_the_terminal = {"help", "json", "csv", "log_format", "no_wait"}
    for command, parser in command_parsers().items():
        if command != "compile":  # Its function needs TFF.
            own = functions.get(command) or [getattr(fedbeam, command)]
            keywords = {name for each in own for name in inspect.signature(each).parameters}
            flags = {action.dest for action in parser._actions if action.option_strings}
            assert flags - of_the_terminal <= keywords, command
