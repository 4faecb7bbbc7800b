"""Descriptions of input faults: each is the cause and the fix, or empty if there is no fault."""

from dmsr_ros.transport.stamps import NS_PER_SECOND
from dmsr_ros.transport.synchronizer import Synchronizer

MIN_STAMP_AGE_S, MAX_STAMP_AGE_S = -0.5, 1.0  # on arrival
MAX_CLOCK_OFFSET_S = 5.0
MAX_LOSS_FRACTION = 0.2


def describe_unpaired(synchronizer: Synchronizer) -> str:
    """Explain why the last unpaired depth frame has no colour image."""
    depth, timing = synchronizer.last_unpaired, synchronizer.colour
    if not (depth and timing.newest) or depth.arrival - timing.newest.arrival > NS_PER_SECOND:
        return "no colour image arrives"
    # The age of a colour image on arrival, minus that of a depth frame.
    lag_s = (depth.time - depth.arrival - timing.newest.time + timing.newest.arrival) / 1e9
    gap_s = min(abs(time - depth.time) for time in timing.times) / 1e9
    if abs(lag_s) > MAX_CLOCK_OFFSET_S:
        fix = f"the cameras' clocks differ by {lag_s:.0f} s: set sync_clock:=arrival"
    elif timing.intervals and abs(lag_s) * 1e9 > timing.period and gap_s * 1e9 > timing.period / 2:
        offset_s = synchronizer.settings.sync_offset + lag_s
        fix = f"set sync_offset:={offset_s:.3f} if the colour stamps are skewed"
        fix += f", or colour_wait:={1.5 * lag_s:.3f} if colour only arrives late" * (lag_s > 0)
    elif synchronizer.settings.sync == "exact":
        fix = "sync is exact: set sync:=nearest"
    else:
        fix = f"colour is slow or was lost: set sync_tolerance:={gap_s + 0.005:.3f} to accept that"
    return f"no colour image pairs up: the nearest is {gap_s:.3f} s from the depth; {fix}"


def describe_frozen_stamps(synchronizer: Synchronizer) -> str:
    if not (roles := synchronizer.frozen_stamp_roles) or synchronizer.settings.restamp:
        return ""
    return (
        f"{' and '.join(roles)} stamps are zero or stand still, so frames pair by arrival: set the "
        "driver to stamp each image, or set restamp"
    )


def describe_clock_offset(age_s: float) -> str:
    if MIN_STAMP_AGE_S < age_s < MAX_STAMP_AGE_S:
        return ""
    return (
        f"depth stamps are {abs(age_s):.1f} s {'old' if age_s > 0 else 'in the future'}, and "
        "navigation may reject outputs with them: set the driver to use this computer's clock, or "
        "set restamp, or for a bag use_sim_time"
    )


def describe_lost_messages(topic: str, received_count: int, lost_count: int) -> str:
    if lost_count < 3 or lost_count <= MAX_LOSS_FRACTION * (received_count + lost_count):
        return ""
    return (
        f"{lost_count} of {received_count + lost_count} messages on {topic} were lost: make the "
        "camera's publisher reliable, or raise net.core.rmem_max (see docs/troubleshooting.md)"
    )
