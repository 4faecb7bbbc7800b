"""Time each stage, model and backend on this machine, with CPU and memory."""

import argparse
import json
from pathlib import Path
from typing import Any

from dmsr_ros.cli.options import MODEL_HELP, parse_image_size
from dmsr_ros.models import is_guided_model, model_files
from dmsr_ros.settings import NAMED_BACKENDS, Settings
from dmsr_ros.utils.limits import MAX_RATIO, check_size

SIZES = [(320, 240), (640, 480), (1280, 720), (1920, 1080), (3840, 2160)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models", nargs="+", default=["realtime", "accurate", "idfe", "patch"], help=MODEL_HELP
    )
    parser.add_argument("--backends", nargs="+", choices=NAMED_BACKENDS, help="all that work")
    parser.add_argument(
        "--sizes", nargs="+", type=parse_image_size, default=SIZES, metavar="WxH", help="QVGA to 4K"
    )
    parser.add_argument("--ratio", type=float, default=4, help="of colour to depth (4)")
    parser.add_argument(
        "--aligned", action="store_true", help="also time depth that shows the colour view already"
    )
    parser.add_argument("--threads", type=int, default=0, help="as the node's parameter")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each line (0.5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")


def run_command(options: argparse.Namespace) -> None:
    from dmsr_ros.evaluation.benchmark import COLUMNS, run_benchmark
    from dmsr_ros.inference.backend import BackendError
    from dmsr_ros.inference.selection import has_nvidia_driver
    from dmsr_ros.utils.filesystem import write_file

    _check_options(options)
    backends = options.backends or (NAMED_BACKENDS if has_nvidia_driver() else ["cpu"])
    print(
        "Median ms on a simulated room; p99 is the total's 99th percentile.\n"
        "beside: the depth camera sits beside the colour camera.\n"
        "host: the total less the network."
    )
    titles = "".join(f"{column:>10}" for column in (*COLUMNS, "p99"))
    rows: list[dict[str, Any]] = []
    for model in options.models:
        for backend in backends if is_guided_model(model) else ["cpu"]:
            settings = Settings(
                model=model, backend=backend, threads=options.threads, allow_fallback=False
            )
            print(f"\n{f'{model} on {backend}':20}{titles}{'CPU ms':>8}{'MB':>7}", flush=True)
            remaining = set(options.sizes)
            timings = run_benchmark(
                settings, options.sizes, options.ratio, options.seconds, aligned=options.aligned
            )
            try:
                for timing in timings:
                    print(timing.format_row(), flush=True)
                    rows.append({"model": model, "backend": backend, **timing._asdict()})
                    remaining.discard(timing.size)
            except BackendError as error:
                if options.backends:
                    raise
                print(f"not measured: {error}")
            else:
                for width, height in sorted(remaining):
                    print(f"{width}x{height} is skipped: too slow or too large for this machine")
    if options.json:
        write_file(options.json, json.dumps(rows, indent=1).encode())
        print(f"wrote {options.json}")


def _check_options(options: argparse.Namespace) -> None:
    for model in options.models:
        model_files(model)
    for width, height in options.sizes:
        check_size(width, height, "--sizes")
    if not 1 <= options.ratio <= MAX_RATIO:
        raise ValueError(f"--ratio must be from 1 to {MAX_RATIO}")
    if options.json and options.json.exists():
        raise ValueError(f"{options.json} exists, and is never overwritten: choose another name")
