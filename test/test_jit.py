import os
import subprocess
import sys

import pytest

LOOP = """
from dmsr_ros.utils.jit import jit

@jit
def compute_total(count):
    return count * count - 2
"""
PROGRAM = "import loop; print(loop.compute_total(4), len(loop.compute_total.stats.cache_hits))"
COMPILED, FROM_CACHE = ["14", "0"], ["14", "1"]


@pytest.fixture
def run_program(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)

    def run_python(program=PROGRAM, **variables):
        environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
        return subprocess.run(
            [sys.executable, "-c", program],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )

    return run_python


def test_old_coverage_package_is_tolerated(run_program, tmp_path):
    (tmp_path / "coverage.py").write_text("__version__ = '6.2'")  # it has no `types` either
    process = run_program(f"{PROGRAM}; import coverage; print(coverage.__version__)")
    assert process.stdout.split() == [*COMPILED, "6.2"]


def test_damaged_cache_is_rebuilt(run_program, tmp_path):
    run_program()
    (index,), (code,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.nbc")
    index.write_bytes(b"")
    assert run_program().stdout.split() == COMPILED
    stored = code.read_bytes()
    inside = stored.index(b"\x7fELF") + 64  # the machine code, just past its header
    code.write_bytes(stored[:inside] + bytes(64) + stored[inside + 64 :])
    assert run_program().stdout.split() == COMPILED
    assert run_program().stdout.split() == FROM_CACHE


def test_change_in_another_module_invalidates_cache(run_program, tmp_path):
    (tmp_path / "loop.py").write_text("from other import OFFSET\n" + LOOP.replace("2", "OFFSET"))
    for offset, expected in ("2", COMPILED), ("2", FROM_CACHE), ("10", ["6", "0"]):
        (tmp_path / "other.py").write_text(f"OFFSET = {offset}")
        assert run_program().stdout.split() == expected


def test_unwritable_home_only_warns(run_program, tmp_path):
    blocked = tmp_path / "__pycache__"
    blocked.touch()  # permissions would not stop root
    process = run_program(HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert process.stdout.split() == COMPILED
    assert "NUMBA_CACHE_DIR" in process.stderr
    assert "Traceback" not in process.stderr


def test_cold_compilation_is_logged_once(run_program):
    program = (
        f"import logging; logging.basicConfig(level='INFO'); {PROGRAM}; loop.compute_total(.5)"
    )
    assert run_program(program).stderr.count("compiling") == 1
    assert run_program(program).stderr == ""


def test_full_disk_only_warns(run_program):
    process = run_program(f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (0, 0)); {PROGRAM}")
    assert process.stdout.split() == COMPILED
    assert "NUMBA_CACHE_DIR" in process.stderr
