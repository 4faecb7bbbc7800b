"""How many of the next second's frames the node delivers after each fault, at VGA and 30 Hz."""

import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "test"))
from faults import FAULTS, run_faulty_node

from dmsr_ros.utils.process import disable_heap_trimming

disable_heap_trimming()
with run_faulty_node((480, 640), subprocess.DEVNULL) as injector:
    for name, inject_fault in FAULTS.items():
        injector.publish_stream(20)
        injector.received.clear()
        inject_fault(injector)
        stamps = injector.publish_stream(30)
        injector.harness.spin_until(time.monotonic() + 0.2)
        delivered = len(injector.received.keys() & set(stamps))
        wrong_count = len(injector.find_wrong_frames())
        print(f"{name:32}{delivered}/30 delivered, {wrong_count} wrong", flush=True)
        if name == "a new resolution":  # and back to VGA
            inject_fault(injector)
