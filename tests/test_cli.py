import shlex
import tomllib
from pathlib import Path

import pytest

from fapr_fast.cli import EXAMPLES, build_parser, main


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    return capsys.readouterr().out


def test_the_version_is_the_projects(capsys):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert printed(capsys, "--version") == f"fapr {project['version']}\n"


@pytest.mark.parametrize("command", EXAMPLES)
def test_each_help_ends_with_examples_that_parse(command, capsys):
    examples = printed(capsys, command, "--help").partition("example:\n")[2].splitlines()
    assert {build_parser().parse_args(shlex.split(line)[1:]).command for line in examples} == {command}
