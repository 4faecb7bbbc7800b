"""Runs the pipeline on assembled frames, and publishes the results."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import count
from typing import Any

import sensor_msgs.msg
from builtin_interfaces.msg import Time
from std_msgs.msg import Header

from dmsr_ros.models import is_guided_model
from dmsr_ros.node.diagnostics import COMPILING, STALLED, Diagnostics
from dmsr_ros.node.warm_up import run_warm_up
from dmsr_ros.node.worker import Worker
from dmsr_ros.node.working_size import DenseTiming, WorkingSizeController
from dmsr_ros.pipeline import Pipeline, Result
from dmsr_ros.settings import Settings
from dmsr_ros.transport.frames import Frame, ProcessedFrame
from dmsr_ros.transport.outputs import PREVIEW, SPARSE_TOPICS
from dmsr_ros.transport.stamps import NS_PER_SECOND
from dmsr_ros.utils.process import trim_heap

STOP_TIMEOUT_S = 1.5
# Keeps obstacles on time on a saturated CPU. On Linux it applies to one thread and those it starts.
DENSE_NICENESS = 10
OVERLOAD_MESSAGE = "obstacles are late or at half rate: free a core, or lower the frame rate"
_log = logging.getLogger(__name__)


def make_message(name: str, /, **fields: Any) -> Any:
    """Return rclpy's `sensor_msgs/<name>`, which shares the memory of `data`."""
    message = getattr(sensor_msgs.msg, name)()
    for field, value in fields.items():
        # The setter would copy `data`, although rclpy serializes any buffer.
        setattr(message, "_data" if field == "data" else field, value)
    return message


def make_header(stamp_ns: int, frame_id: str) -> Header:
    seconds, nanoseconds = divmod(stamp_ns, NS_PER_SECOND)
    return Header(stamp=Time(sec=seconds, nanosec=nanoseconds), frame_id=frame_id)


@lru_cache(maxsize=1)
def _may_use_gpu(settings: Settings) -> bool:
    """The backend's name does not tell: the CPU stands in while an engine is being built."""
    if settings.backend == "cpu" or not is_guided_model(settings.model):
        return False
    from dmsr_ros.inference.selection import has_nvidia_driver  # `patch` runs without onnx

    return has_nvidia_driver() and any(map(find_spec, ("tensorrt", "torch")))


class FrameProcessor:
    """Publishes each frame on those of `publishers`, by topic, that have a subscriber.

    Obstacles never wait for the model. The sparse worker detects them in every frame. The dense
    worker upsamples the newest frame and owns the GPU. A third thread compiles, loads models, and
    prepares each new working size.
    """

    def __init__(
        self, settings: Settings, publishers: Mapping[str, Any], diagnostics: Diagnostics
    ) -> None:
        self._publishers, self._diagnostics = publishers, diagnostics
        self._next_preview_time = 0.0
        self._sparse_worker = Worker("sense", diagnostics.statistics)
        self._dense_worker = Worker("upsample", diagnostics.statistics)
        self._background_worker = ThreadPoolExecutor(1, "load")
        self._obstacle_warm_up = self._background_worker.submit(run_warm_up, "warm_up_obstacles")
        self._dense_worker.submit(os.nice, DENSE_NICENESS)
        self._pipeline = self._dense_worker.submit(Pipeline, settings).result()
        self.warm_up = self._background_worker.submit(run_warm_up, "warm_up")
        self._sequence, self._size_controller = count(), WorkingSizeController()
        self._resizing: Future[None] = self.warm_up
        self._working_size = (0, 0)

    def get_subscribed_topics(self) -> list[str]:
        """Return the output topics that have a subscriber, in the order of publishing."""
        return [topic for topic, each in self._publishers.items() if each.get_subscription_count()]

    def submit_frame(self, frame: Frame) -> None:
        """Process `frame` asynchronously, unless a newer one replaces it first."""
        if self._obstacle_warm_up.done():
            process_frame = partial(self._process_frame, frame, next(self._sequence))
            self._sparse_worker.submit_frame(process_frame)

    def reconfigure(self, settings: Settings, on_wait: Callable[[], None]) -> None:
        """Apply `settings` from the next frame, calling `on_wait` every 2 ms while a model loads.

        Raises whatever the loading raises. The previous settings then stay in use.
        """
        if settings.model == self._pipeline.settings.model:
            self._pipeline.reconfigure(settings)
            return
        loading = self._background_worker.submit(self._pipeline.reconfigure, settings)
        while wait([loading], 0.002).not_done:
            on_wait()
        loading.result()

    def check_workers(self) -> None:
        """Report to the diagnostics if compilation or a stalled worker is delaying outputs."""
        sparse_stall_s = self._sparse_worker.get_stall_duration()
        stall_s = sparse_stall_s or self._dense_worker.get_stall_duration()
        has_obstacles = self._obstacle_warm_up.done() and not sparse_stall_s
        published = "only obstacles are" if has_obstacles else "nothing is"
        compiling = stalled = ""
        if not self.warm_up.done():
            if not has_obstacles or set(self.get_subscribed_topics()) - set(SPARSE_TOPICS):
                compiling = f"compiling, so {published} published yet"
        elif stall_s:
            stalled = (
                f"one frame has taken {stall_s:.1f} s so far, and {published} published: unless "
                "it is the first of its size, the worker is stalled, so restart the node"
            )
        self._diagnostics.set_conditions({COMPILING: compiling, STALLED: stalled})

    def stop(self) -> None:
        """Finish the frames in progress and release the GPU, waiting at most `STOP_TIMEOUT_S`."""
        wait([self._sparse_worker.submit(lambda: None)], STOP_TIMEOUT_S / 2)
        wait([self._dense_worker.submit(self._pipeline.close)], STOP_TIMEOUT_S / 2)

    def _process_frame(self, frame: Frame, sequence: int) -> None:
        topics = self.get_subscribed_topics()
        if PREVIEW in topics and time.monotonic() < self._next_preview_time:
            topics.remove(PREVIEW)
        sparse_topics = [topic for topic in topics if topic in SPARSE_TOPICS]
        if frame.is_colour_paused or not self.warm_up.done():
            topics = sparse_topics
        if not topics:
            return
        processed = frame.run_pipeline(self._pipeline)
        if self._sparse_worker.is_overloaded and self.warm_up.done():
            self._diagnostics.report_problem("overload", OVERLOAD_MESSAGE)
        for kind, text in processed.notices.items():  # even if the dense worker skips this frame
            self._diagnostics.report_problem(kind, text)
        if topics == sparse_topics:
            self._finish_frame(frame, processed, topics)
        else:
            dense_topics = topics[len(sparse_topics) :]
            finish = partial(self._finish_dense_frame, frame, processed, dense_topics, sequence)
            self._dense_worker.submit_frame(finish)
            self._publish_topics(frame, processed, sparse_topics)

    def _finish_dense_frame(
        self, frame: Frame, processed: ProcessedFrame, topics: list[str], sequence: int
    ) -> None:
        start_time, is_resizing = time.monotonic(), not self._resizing.done()
        self._finish_frame(frame, processed, topics)
        if processed.statistics and topics != [PREVIEW] and not is_resizing:
            arrival_s = frame.pair.depth.arrival / NS_PER_SECOND
            timing = DenseTiming(sequence, arrival_s, time.monotonic() - start_time)
            self._adapt_working_size(timing, processed.result)

    def _adapt_working_size(self, timing: DenseTiming, result: Result) -> None:
        settings, size = result.settings, result.working_size
        if size != self._working_size:  # the buffers of the last size have been freed
            self._working_size = size
            self._background_worker.submit(trim_heap)
        if settings.adaptive_size and not (result.fallback or _may_use_gpu(settings)):
            factor = self._size_controller.choose_factor(timing, result.views, size)
            if factor is not None:
                self._resizing = self._background_worker.submit(self._resize, factor, result)

    def _resize(self, max_factor: int, result: Result) -> None:
        try:
            self._pipeline.limit_working_size(max_factor, result)
        except Exception as error:  # the current size still works
            _log.warning("the working size cannot be changed: %s", error)

    def _finish_frame(self, frame: Frame, processed: ProcessedFrame, topics: list[str]) -> None:
        start_time = time.monotonic()
        if PREVIEW in topics and start_time < self._next_preview_time:  # used by the last frame
            topics.remove(PREVIEW)
        elif PREVIEW in topics:
            self._next_preview_time = start_time + 1 / self._pipeline.settings.preview_rate
        self._publish_topics(frame, processed, topics)
        publish_s = time.monotonic() - start_time - processed.upsampling_seconds
        self._diagnostics.record_frame(frame.pair, processed, self._pipeline.backend, publish_s)

    def _publish_topics(self, frame: Frame, processed: ProcessedFrame, topics: list[str]) -> None:
        stride = self._pipeline.settings.cloud_stride
        stamp_header = partial(make_header, frame.stamp_ns)
        for topic, message in processed.make_messages(make_message, topics, stamp_header, stride):
            self._publishers[topic].publish(message)
