import os
import subprocess
import sys

PROGRAM = """
from dmsr_ros.node.warm_up import run_warm_up
from dmsr_ros.utils.jit import event
from dmsr_ros.pipeline.preprocessing import _apply_range_limits

with event.install_recorder("numba:run_pass") as passes:
    run_warm_up("warm_up_obstacles")
print(len(passes.buffer), len(_apply_range_limits.stats.cache_hits))
"""


def test_empty_cache_is_filled_by_a_subprocess(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert output.split() == ["0", "1"]  # no compiler pass ran in the process itself
