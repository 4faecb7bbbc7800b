"""Build, check and cache TensorRT engines, so that the node starts on the GPU at once."""

import argparse
from contextlib import closing
from pathlib import Path

from dmsr_ros.cli.options import parse_image_size
from dmsr_ros.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="realtime", help="a network's name or file")
    parser.add_argument(
        "--size",
        nargs="+",
        type=parse_image_size,
        default=[(640, 480)],
        metavar="WxH",
        help="the network's working size; for registered depth, the output's (640x480)",
    )
    parser.add_argument("--calibration", type=Path, help="derive the size from this calibration")
    parser.add_argument("--output-width", type=int, default=0, help="the node's output_width")


def run_command(options: argparse.Namespace) -> None:
    from dmsr_ros.geometry.calibration import read_rig
    from dmsr_ros.inference.backend import wrap_backend_errors
    from dmsr_ros.inference.inputs import build_example_inputs, get_padded_size
    from dmsr_ros.inference.tensorrt.backend import TensorRtBackend
    from dmsr_ros.models import is_guided_model, model_files
    from dmsr_ros.pipeline.views import compute_views
    from dmsr_ros.utils.limits import check_size
    from dmsr_ros.weights import read_weights

    if not is_guided_model(options.model):
        raise InputError(f"model {options.model} is no network, and needs no engine")
    if options.calibration:
        rig = read_rig(options.calibration)
        options.size = [compute_views(rig, options.output_width).working.size]
    for width, height in options.size:
        check_size(width, height, "--size")
    for weights in map(read_weights, model_files(options.model)):
        with wrap_backend_errors("tensorrt"), closing(TensorRtBackend(weights)) as backend:
            for width, height in options.size:
                backend.run_network(build_example_inputs(height, width, weights.inputs))
                path = backend.get_engine_path(get_padded_size(height, width))
                if not path.exists():
                    raise OSError(f"{path} cannot be written")
                print(f"wrote {path}")
