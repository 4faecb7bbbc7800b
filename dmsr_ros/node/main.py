"""The `upsample_node` executable."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence

import rclpy
from rclpy.signals import SignalHandlerOptions
from rclpy.utilities import get_rmw_implementation_identifier

from dmsr_ros.node.dds import configure_large_messages, ensure_log_directory, get_buffer_warning
from dmsr_ros.node.launch_plan import READY_MESSAGE
from dmsr_ros.utils.process import disable_heap_trimming

SHUTDOWN_TIMEOUT_S = 3.0  # `ros2 launch` escalates its signal after 5 s
# At the default, each NumPy call of a frame waits 5 ms for the GIL while a model loads.
SWITCH_INTERVAL_S = 2e-4


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the node until SIGINT or SIGTERM. Return 1 if it cannot start, and otherwise 0."""
    disable_heap_trimming()  # before any thread gets an arena of its own
    # rclpy's own handlers would shut the context down while a worker is publishing.
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    threading.Thread(target=_enforce_shutdown, args=[stop_event], daemon=True).start()
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")  # huge pages would refill a trimmed heap
    # Numba would load SciPy's BLAS, which costs 25 MB and 0.1 s and is not used.
    sys.modules.setdefault("scipy.linalg", None)  # type: ignore[arg-type]
    from dmsr_ros.node.upsample import UpsampleNode, spin_node  # slow, so after the handlers

    sys.setswitchinterval(SWITCH_INTERVAL_S)
    with contextlib.ExitStack() as cleanup:
        try:
            ensure_log_directory()
            rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
            cleanup.callback(rclpy.shutdown)
            with configure_large_messages():
                node = UpsampleNode()
        except (ValueError, OSError, RuntimeError) as error:
            print(f"upsample_node: {error}", file=sys.stderr)
            return 1
        cleanup.callback(node.destroy_node)
        if warning := get_buffer_warning(get_rmw_implementation_identifier()):
            node.get_logger().warning(warning)
        # Printed, not logged, so that no log level hides it from the launch file.
        node.warm_up.add_done_callback(lambda _: print(READY_MESSAGE, file=sys.stderr, flush=True))
        spin_node(node, stop_event)
    return 0


def _enforce_shutdown(stop_event: threading.Event) -> None:
    """Watchdog: Numba, a model's loading and a hung backend cannot be interrupted."""
    stop_event.wait()
    time.sleep(SHUTDOWN_TIMEOUT_S)
    os._exit(0)
