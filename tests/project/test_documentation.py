"""The README's code, and each whole program in docs/, runs as written and prints what its comments say."""

import re
import shlex
import subprocess

import pytest

from support import ROOT, run_python

README = ROOT / "README.md"
# A comment on a print gives its output if it holds nothing but numbers and brackets. Their layout is free.
PRINTED = re.compile(r"^ *print\(.*\)  # ([-\d.,()\[\] ]+)$", re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def is_whole_program(code):
    # PyTorch is not in this environment, and the rest are fragments or need a cluster that already runs.
    return "import farhand as fh" in code and "with fh.LocalCluster(" in code and "plugins=" not in code


PROGRAMS = {
    f"{page.stem}-{number}": code
    for page in (README, *sorted((ROOT / "docs").glob("*.md")))
    for number, code in enumerate(blocks(page, "python"), 1)
    if page == README or is_whole_program(code)
}


def test_the_programs_and_their_printed_values_are_found():
    assert PRINTED.findall(PROGRAMS["README-1"])
    assert "gradients-1" in PROGRAMS


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_prints_what_it_says(name, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAMS[name])
    done = run_python("program.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    lines = map(numbers, done.stdout.splitlines())
    for expected in PRINTED.findall(PROGRAMS[name]):
        assert numbers(expected) in lines, f"{expected!r} is missing from, or out of order in:\n{done.stdout}"


def test_the_table_of_how_ops_run_on_a_pool_is_current():
    done = run_python(ROOT / "tools" / "generate_patterns.py", "--check")  # Other tests add ops to this process.
    assert done.returncode == 0, done.stderr


def test_the_readmes_commands_are_ones_that_other_tests_run():
    """Running them here would run this suite inside itself. test_demo and test_packaging cover what they do."""
    commands = [shlex.split(line, comments=True) for code in blocks(README, "sh|bash") for line in code.splitlines()]
    assert commands
    for command in filter(None, commands):
        if command[0] == "make":
            done = subprocess.run(["make", "--dry-run", *command[1:]], cwd=ROOT, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            assert {"demo": "farhand demo", "test": "pytest"}[command[1]] in done.stdout
        elif command[:3] != ["farhand", "up", "--ssh"]:  # tests/over_ssh runs that one.
            assert command == ["pip", "install", "."], f"nothing checks the README's command {shlex.join(command)}"
