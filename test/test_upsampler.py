import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from scenes import downsample_area, make_box_scene, make_grey_image

import dmsr_ros
from dmsr_ros import Upsampler
from dmsr_ros.inference.backend import BackendError
from dmsr_ros.inference.selection import has_nvidia_driver
from dmsr_ros.models import MODELS, model_files

DEPTH, RGB = np.ones((12, 16), np.float32), make_grey_image(48, 64)


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return Upsampler(request.param, "cpu")


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ((12, 16), (48, 64)),
        ((17, 23), (43, 101)),
        ((9, 9), (9, 9)),
        ((1, 1), (16, 3)),
        ((3, 40), (48, 41)),
    ],
)
def test_any_size_gives_new_metric_array(model, small, large):
    depth, rgb = np.full(small, 2, np.float32), make_grey_image(*large)
    depth.flags.writeable = rgb.flags.writeable = False
    dense = model(depth, rgb)
    assert (dense.shape, dense.dtype) == (large, np.float32)
    assert not np.shares_memory(dense, model(depth, rgb))
    np.testing.assert_allclose(dense, 2, rtol=0.01)


def test_pixel_centres_match_opencv_resize(model):
    truth = np.tile(np.linspace(2, 3, 96, dtype=np.float32), (64, 1))
    error = (model(downsample_area(truth, 4), make_grey_image(64, 96)) - truth)[8:-8, 8:-8]
    assert abs(error.mean()) < 0.3 / 96  # a third of a pixel's step


@pytest.mark.parametrize("hole", [np.nan, 0, np.inf, -np.inf, -1])
def test_invalid_depth_gives_nan(model, hole):
    assert np.isnan(model(np.full_like(DEPTH, hole), RGB)).all()


def test_strided_and_float64_inputs_are_accepted(realtime):
    truth, rgb = make_box_scene()
    coarse = downsample_area(truth, 4)
    flipped = realtime(np.asfortranarray(coarse, float)[::-1], rgb[::-1, :, ::-1])
    np.testing.assert_array_equal(flipped, realtime(coarse[::-1].copy(), rgb[::-1, :, ::-1].copy()))


@pytest.mark.parametrize(
    ("depth", "rgb", "error", "cause"),
    [
        (DEPTH.astype(np.uint16), RGB, TypeError, "millimetres"),
        (DEPTH.tolist(), RGB, TypeError, "NumPy array"),
        (DEPTH, RGB.astype(float), TypeError, "uint8"),
        (DEPTH, RGB[..., 0], ValueError, "shape"),
        (DEPTH[None], RGB, ValueError, "shape"),
        (DEPTH[:0], RGB, ValueError, "empty"),
        (DEPTH, RGB[:6], ValueError, "ratio"),
        (DEPTH[:2], RGB, ValueError, "ratio"),
        (DEPTH, np.broadcast_to(RGB[0, 0], (20000, 20000, 3)), ValueError, "limit"),
    ],
)
def test_invalid_input_error_names_cause(realtime, depth, rgb, error, cause):
    with pytest.raises(error, match=cause):
        realtime(depth, rgb)


def test_unknown_name_error_lists_choices():
    with pytest.raises(ValueError, match="realtime"):
        Upsampler("fast")
    with pytest.raises(ValueError, match="tensorrt"):
        Upsampler(backend="gpu")


@pytest.mark.skipif(has_nvidia_driver(), reason="there is a GPU")
@pytest.mark.parametrize("backend", ["tensorrt", "cuda"])
def test_named_backend_has_no_fallback(backend):
    for model in ("realtime", "patch"):
        with pytest.raises(BackendError, match=backend):
            Upsampler(model, backend)
    assert Upsampler().backend == "cpu"


@pytest.mark.parametrize("name", ["weights.onnx", "dictionary.npz"])
def test_damaged_file_error_names_file(tmp_path, name):
    (tmp_path / name).write_bytes(b"\x80\x04 no model")
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        Upsampler(tmp_path / name)


def test_newer_format_is_refused(tmp_path):
    graph = onnx.load(model_files("realtime")[0])
    graph.metadata_props[0].value = json.dumps({"format": 99})
    onnx.save(graph, tmp_path / "future.onnx")
    with pytest.raises(ValueError, match="format 99"):
        Upsampler(tmp_path / "future.onnx")


@pytest.mark.parametrize(
    ("model", "missing"), [("realtime", "torch"), ("patch", "torch onnx onnxruntime")]
)
def test_optional_libraries_are_not_imported(model, missing):
    script = (
        f"import sys; sys.modules.update(dict.fromkeys('{missing} rclpy'.split()))\n"
        "import numpy as np, dmsr_ros\n"
        f"print(dmsr_ros.Upsampler('{model}', 'cpu')(np.ones((4, 4)), np.zeros((8, 8, 3), "
        "'u1')).shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(8, 8)\n"


def test_rig_is_built_from_exported_names():
    camera = dmsr_ros.Camera(16, 12, 15, 15, 7.5, 5.5)
    rig = dmsr_ros.Rig(camera, camera.resized(64, 48), dmsr_ros.Pose(translation=(0.01, 0, 0)))
    result = dmsr_ros.Pipeline(dmsr_ros.Settings(model="nearest")).process(DEPTH, RGB, rig)
    assert np.nanmedian(result.depth) == pytest.approx(1, abs=0.001)
