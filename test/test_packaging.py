import runpy
from types import SimpleNamespace

import pytest
from conftest import ROOT
from packaging.requirements import Requirement

CUDA_12 = "cuda-bindings==12.*", "numba-cuda[cu12]>=0.30"
CUDA_13 = "cuda-bindings==13.*", "numba-cuda[cu13]>=0.30"


@pytest.mark.parametrize(
    ("numpy_version", "modules", "is_jetson", "cuda_major", "expected"),
    [
        ("1.21.5", {"cv2", "tensorrt"}, True, 12, ["numpy<2", *CUDA_12]),
        ("1.26.4", {"cv2"}, True, 13, ["numpy<2", *CUDA_13]),
        ("1.26.4", {"cv2"}, False, 13, ["numpy<2"]),
        ("2.3.5", {"cv2"}, False, 0, []),
        ("2.3.5", {"tensorrt"}, False, 13, ["opencv-python-headless", *CUDA_13]),
    ],
    ids=["jetpack-6", "jetpack-7-without-tensorrt", "jazzy", "lyrical", "desktop-gpu"],
)
def test_platform_pins(
    monkeypatch, capsys, numpy_version, modules, is_jetson, cuda_major, expected
):
    list_requirements = runpy.run_path(ROOT / "requirements/platform_pins.py")["list_requirements"]
    monkeypatch.setattr("numpy.__version__", numpy_version)
    list_requirements.__globals__.update(
        find_spec=modules.__contains__,
        get_cuda_major_version=lambda: cuda_major,
        JETSON_RELEASE_FILE=SimpleNamespace(exists=lambda: is_jetson),
    )
    assert list_requirements() == expected
    is_missing = is_jetson and "tensorrt" not in modules
    assert ("python3-libnvinfer" in capsys.readouterr().err) == is_missing


def test_onnx_runtime_releases_that_abort_on_jetson_are_excluded():
    lines = (ROOT / "requirements/runtime.txt").read_text().splitlines()
    (requirement,) = (Requirement(line) for line in lines if line.startswith("onnxruntime"))
    versions = ["1.18.1", "1.19.2", "1.20.1", "1.23.2", "1.24.4", "1.26.0", "1.27.0"]
    assert list(requirement.specifier.filter(versions)) == ["1.18.1", "1.27.0"]
