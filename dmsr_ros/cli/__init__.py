"""The `dmsr` command. Subcommands import their libraries when they run, to keep --help fast."""

import argparse
import logging
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from dmsr_ros.utils.process import disable_heap_trimming

COMMANDS = "upsample convert evaluate calibrate train build-engine benchmark doctor demo"
INTERRUPTED_STATUS = 130


def get_version() -> str:
    """Return the version in a checkout's package.xml, or else that of the installed package."""
    with suppress(OSError):
        manifest = (Path(__file__).resolve().parents[2] / "package.xml").read_text("utf-8")
        if match := re.search("<name>dmsr_ros</name>.*?<version>(.+?)<", manifest, re.DOTALL):
            return match[1]
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("dmsr_ros")
    return "unknown"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, by default from `sys.argv`, and return the exit status."""
    words = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser("dmsr", description="Dense depth from ToF depth and colour.")
    parser.add_argument("--version", action="version", version=f"dmsr {get_version()}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS.split():
        module = import_module(f"{__name__}.{name.replace('-', '_')}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        subparser.set_defaults(
            run_command=module.run_command, command_line=shlex.join(["dmsr", *words])
        )
        module.add_arguments(subparser)
    options = parser.parse_args(words)
    disable_heap_trimming()
    logging.basicConfig(format="dmsr: %(message)s")
    logging.getLogger("dmsr_ros").setLevel(logging.INFO)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # so that partial results are removed
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal_number, signal.default_int_handler)
    if arguments is None:
        sys.unraisablehook = _repeat_interrupt
    try:
        options.run_command(options)
    except KeyboardInterrupt:
        if arguments is None and threading.active_count() > 1:
            sys.stdout.flush()
            os._exit(INTERRUPTED_STATUS)  # a normal exit would join a thread that is compiling
        return INTERRUPTED_STATUS
    except (ValueError, OSError, RuntimeError, ImportError) as error:
        print(f"dmsr: {error}", file=sys.stderr)
        return 1
    return 0


def _repeat_interrupt(unraisable: Any) -> None:
    """Python discards a `KeyboardInterrupt` raised in a finalizer or in one of LLVM's callbacks."""
    if unraisable.exc_type is KeyboardInterrupt:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
    else:
        sys.__unraisablehook__(unraisable)
