"""The real node, with the fault that the file at $FAULT_FILE currently names."""

import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from geometry_msgs.msg import TransformStamped

from dmsr_ros.inference.backend import Backend
from dmsr_ros.inference.selection import BackendChain
from dmsr_ros.node.main import main
from dmsr_ros.pipeline import Pipeline
from dmsr_ros.transport.frame_assembler import FrameAssembler
from dmsr_ros.transport.frames import Frame
from dmsr_ros.transport.rig_tracker import RigTracker
from dmsr_ros.transport.tf_buffer import TfBuffer
from dmsr_ros.utils.errors import InputError

FAULT_FILE = Path(os.environ["FAULT_FILE"])
run_network, run_pipeline = Backend.run_network, Frame.run_pipeline


def block_during(fault):
    if FAULT_FILE.read_text() == fault:
        print(f"blocked in {fault}", flush=True)
    while FAULT_FILE.read_text() == fault:
        time.sleep(0.01)


def raise_during(fault):
    if FAULT_FILE.read_text() == fault:
        raise MemoryError(fault)


def insert_hook(owner, name, hook):
    """Call `hook` with the method's qualified name before each call of the method."""
    method = getattr(owner, name)

    def call_method(*arguments, **options):
        hook(f"{owner.__name__}.{name}")
        return method(*arguments, **options)

    setattr(owner, name, call_method)


def run_faulty_network(backend, inputs):
    fault = FAULT_FILE.read_text()
    if fault == "exit":
        raise SystemExit
    block_during("hang")
    if fault == "slow network":
        time.sleep(0.1 * inputs["smooth"].size / (96 * 128))
    if fault in ("raise", "nan"):
        faults = {"raise": lambda _: 1 / 0, "nan": lambda _: inputs["smooth"] * np.nan}
        backend._execute_graph = faults[fault]
    try:
        return run_network(backend, inputs)
    finally:
        vars(backend).pop("_execute_graph", None)


def run_faulty_pipeline(frame, pipeline):
    if FAULT_FILE.read_text() == "bug":
        np.ones(2).reshape(3)  # a ValueError that is not caused by the input
    if FAULT_FILE.read_text() == "report pose" and (pose := frame.timing["pose"]):
        raise InputError(f"the camera is at x = {pose.translation[0]:.2f}")
    if FAULT_FILE.read_text() == "slow":
        time.sleep(0.1)
    processed = run_pipeline(frame, pipeline)
    if FAULT_FILE.read_text() == "rotation error":
        processed.result.extrinsic_correction_deg = 1.5
    return processed


if not find_spec("tf2_msgs"):  # see `get_tf_message_type` in faults.py
    TransformStamped.transforms = property(lambda message: [message])
    sys.modules["tf2_msgs"] = sys.modules["tf2_msgs.msg"] = SimpleNamespace(
        TFMessage=TransformStamped
    )
BackendChain.run_network, Frame.run_pipeline = run_faulty_network, run_faulty_pipeline
for method_name in ("__init__", "warm_up", "reconfigure"):
    insert_hook(Pipeline, method_name, block_during)
insert_hook(FrameAssembler, "add_message", raise_during)
insert_hook(RigTracker, "resolve_rig", raise_during)
insert_hook(TfBuffer, "add_message", raise_during)
sys.exit(main())
