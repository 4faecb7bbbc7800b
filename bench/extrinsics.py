"""How fast and how well a stream corrects 2 degrees of roll, on a ray-traced drive.

python bench/extrinsics.py        # through Pipeline
python bench/extrinsics.py live   # through the node, at 15 Hz

The rig weaves at up to 0.8 rad/s, colour is 20 ms later than depth, and there is no odometry.
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from rigs import WIDE

from dmsr_ros import Pipeline, Pose
from dmsr_ros.files.images import convert_to_millimetres
from dmsr_ros.geometry.calibration import write_rig
from dmsr_ros.geometry.projection import unproject_depth
from dmsr_ros.geometry.rig import convert_twist_to_matrix
from dmsr_ros.simulation.cameras import make_pose, render_rgb, render_scene, render_tof_frame
from dmsr_ros.simulation.scenes import generate_room

FRAME_COUNT, RATE_HZ, COLOUR_DELAY_S = 60, 15, 0.02
SCORED_INDICES = range(30, FRAME_COUNT, 3)


class Frame(NamedTuple):
    depth: np.ndarray
    rgb: np.ndarray
    truth: np.ndarray | None  # NaN where the depth camera does not see the surface


def render_drive(seed=0):
    rng = np.random.default_rng(seed)
    room, to_depth = generate_room(rng), np.linalg.inv(WIDE.depth_to_rgb.matrix)

    def get_pose(time_s):
        motion = np.array([0, 0, 0.2 * np.sin(4 * time_s), 0.15 * time_s - 0.4, 0, 0])
        return convert_twist_to_matrix(motion) @ make_pose(0.3, 0.14)

    for index in range(FRAME_COUNT):
        pose, truth = get_pose(index / RATE_HZ), None
        depth = render_tof_frame(room, WIDE.depth, pose).sample_depth(rng)
        rgb = render_rgb(room, WIDE.rgb, get_pose(index / RATE_HZ + COLOUR_DELAY_S) @ to_depth)
        if index in SCORED_INDICES:
            truth = render_scene(room, WIDE.rgb, pose @ to_depth)[0]
            fine = WIDE.depth.resized(*np.multiply(WIDE.depth.size, 4))
            hits = render_scene(room, fine, pose)[0] * np.isfinite(depth).repeat(4, 0).repeat(4, 1)
            points = unproject_depth(WIDE.rgb.rays, truth, to_depth[:3])
            hits = cv2.remap(hits, *fine.project_points(points), cv2.INTER_NEAREST)
            truth[~(np.abs(hits / points[2] - 1) < 0.02)] = np.nan
        yield Frame(depth.astype(np.float32), rgb, truth)


def run_pipeline(frames, rig):
    """Return the dense depth by frame index."""
    pipeline, outputs, angles = Pipeline(offline=True), {}, []
    for index, frame in enumerate(frames):
        stamp = index / RATE_HZ
        result = pipeline.process(*frame[:2], rig, stamp=stamp, rgb_stamp=stamp + COLOUR_DELAY_S)
        angles.append(result.extrinsic_correction_deg)
        if index in SCORED_INDICES:
            outputs[index] = result.depth
    print("correction in degrees, every third frame:", *(f"{each:.2f}" for each in angles[::3]))
    return outputs


def run_node(frames, rig):
    """Return the dense depth by frame index, for the frames that the node published."""
    from dmsr_ros.node.harness import make_camera_messages, run_node_process
    from dmsr_ros.transport.stamps import get_stamp_ns

    inputs, received, stamps = [make_camera_messages(*each[:2], rig) for each in frames], [], []
    with tempfile.TemporaryDirectory() as directory:
        write_rig(Path(directory), rig)
        with run_node_process({"calibration": directory}, subprocess.DEVNULL) as harness:
            harness.subscribe_topic("upsampled/image", received.append)
            # Without colour edges, so that the correction starts with the drive.
            blank = make_camera_messages(
                convert_to_millimetres(frames[0].depth), 0 * frames[0].rgb, rig
            )
            harness.publish_until(blank, lambda: len(received) > 3)
            harness.spin_until(time.monotonic() + 1)
            start_ns, start_time = time.time_ns(), time.monotonic()
            for index, messages in enumerate(inputs):
                stamps.append(start_ns + index * 10**9 // RATE_HZ)
                for role, delay_s in ("depth", 0), ("rgb", COLOUR_DELAY_S):
                    harness.spin_until(start_time + index / RATE_HZ + delay_s)
                    harness.publish_messages(
                        {role: messages[role]}, stamps[-1] + int(1e9 * delay_s)
                    )
            harness.spin_until(time.monotonic() + 2)
    images = {get_stamp_ns(message): message.data for message in received}
    return {
        index: np.frombuffer(images[stamp], np.float32).reshape(frames[0].rgb.shape[:2])
        for index, stamp in enumerate(stamps)
        if stamp in images and index in SCORED_INDICES
    }


def apply_roll(degrees):
    roll = convert_twist_to_matrix(np.radians([0, 0, degrees, 0, 0, 0]))
    return replace(WIDE, depth_to_rgb=Pose.from_matrix(roll @ WIDE.depth_to_rgb.matrix))


def format_score(frames, outputs):
    """Wrong pixels are missing or more than 3% off, among those that both cameras see."""
    truths = {index: frames[index].truth for index in outputs}
    wrong = [
        np.mean(~(np.abs(outputs[index] / truth - 1) < 0.03)[np.isfinite(truth)])
        for index, truth in truths.items()
    ]
    return f"{1000 * np.mean(wrong):.1f} wrong pixels per thousand in {len(wrong)} frames"


if __name__ == "__main__":
    drive, run = list(render_drive()), run_node if sys.argv[1:] == ["live"] else run_pipeline
    for roll_deg in 0, 2:
        print(
            f"roll {roll_deg}:", format_score(drive, run(drive, apply_roll(roll_deg))), flush=True
        )
