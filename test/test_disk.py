"""A failed write leaves existing files intact."""

import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from recordings import camera_records, run_dmsr, write_bag
from scenes import add_noise, downsample_area, make_box_scene, make_registered_rig

from dmsr_ros import files
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.utils.filesystem import TEMPORARY_SUFFIX, replace_atomically, write_file

UPSAMPLE = "upsample depth.png rgb.png --model bicubic --calibration rig --overwrite"
KILLED_WRITER_SCRIPT = """
import os, pathlib, sys
from dmsr_ros.utils.filesystem import replace_atomically
with replace_atomically(pathlib.Path("out")) as partial:
    partial.mkdir()
    (partial / "half").write_text("half")
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth, rgb = make_box_scene()
    files.write_depth(tmp_path / "depth.png", add_noise(downsample_area(truth, 4)))
    files.write_png(tmp_path / "rgb.png", rgb)
    write_rig(tmp_path / "rig", make_registered_rig())


def snapshot_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("outputs", ["o.png", "o.npy", "o.png --cloud o.ply"])
@pytest.mark.parametrize("missing_bytes", [1, 5000])
def test_full_disk_keeps_existing_file(tmp_path, capsys, outputs, missing_bytes):
    command, last = f"{UPSAMPLE} {outputs}".split(), outputs.split()[-1]
    assert run_dmsr(*command) == 0
    before = snapshot_files(tmp_path)
    with limit_file_size(len(before[tmp_path / last]) - missing_bytes):
        status = run_dmsr(*command)
    assert status == 1
    assert last in capsys.readouterr().err
    assert snapshot_files(tmp_path) == before


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("o.png --cloud o.png", "two outputs"),
        ("o.png --cloud rig/../o.png", "two outputs"),
        ("o.png --cloud o.png/o.ply", "two outputs"),
        ("o.png --cloud rgb.png", "is an input"),
        ("o.png --cloud rig/depth_to_rgb.yaml", "is an input"),
        ("o.png --cloud my.yaml --config my.yaml", "is an input"),
        ("link.png", "is an input"),
    ],
)
def test_no_output_replaces_an_input_or_another_output(tmp_path, capsys, outputs, cause):
    (tmp_path / "my.yaml").write_text("max_depth: 8")
    (tmp_path / "link.png").symlink_to("depth.png")
    before = snapshot_files(tmp_path)
    assert run_dmsr(*f"{UPSAMPLE} {outputs}".split()) == 1
    assert cause in capsys.readouterr().err
    assert snapshot_files(tmp_path) == before


def test_next_run_removes_output_of_killed_process(tmp_path):
    write_bag(tmp_path / "in", camera_records(2))
    before = set(tmp_path.iterdir())
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT], check=False).returncode
        == -signal.SIGKILL
    )
    assert [path.name for path in set(tmp_path.iterdir()) - before] == ["out.dmsr-unfinished"]
    assert run_dmsr("convert", "in", "out", "--model", "nearest") == 0
    assert set(tmp_path.iterdir()) - before == {tmp_path / "out"}
    assert not (tmp_path / "out/half").exists()


def test_concurrent_writers_are_serialized(tmp_path):
    def write_number(number):
        with replace_atomically(tmp_path / "shared/file") as temporary_path:
            np.savetxt(temporary_path, [number] * 500)
            return np.loadtxt(temporary_path).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write_number, range(40))) == [[number] * 500 for number in range(40)]
    assert [path.name for path in (tmp_path / "shared").iterdir()] == ["file"]


def test_writer_retries_if_lock_directory_is_removed(tmp_path, monkeypatch):
    original_mkdir, attempts = Path.mkdir, []

    def fail_first_mkdir(directory, **options):
        if str(directory).endswith(TEMPORARY_SUFFIX) and not attempts:
            attempts.append(directory)
            raise FileExistsError(directory)
        original_mkdir(directory, **options)

    # Not `os.mkdir`, of which Python 3.10's pathlib keeps its own reference.
    monkeypatch.setattr(Path, "mkdir", fail_first_mkdir)
    write_file(tmp_path / "file", b"whole")
    assert attempts
    assert (tmp_path / "file").read_bytes() == b"whole"
