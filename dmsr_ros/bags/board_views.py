"""Read pairs of intensity and colour images, for the checkerboard calibration."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from tqdm import tqdm

from dmsr_ros import files
from dmsr_ros.bags.reader import BagReader
from dmsr_ros.bags.topics import find_topics
from dmsr_ros.files.images import decode_image
from dmsr_ros.settings import Settings
from dmsr_ros.transport.compressed import decompress_message
from dmsr_ros.transport.images import decode_depth, decode_rgb
from dmsr_ros.transport.synchronizer import Synchronizer

MAX_PAIR_COUNT = 200
ImagePairs = Iterator[tuple[np.ndarray, np.ndarray]]


def read_directory_pairs(directory: Path) -> ImagePairs:
    """Yield the images of the same name in `intensity/` and `rgb/`."""
    pairs = files.pair_by_name(directory / "intensity", directory / "rgb")
    for intensity, rgb in tqdm(pairs, disable=None):
        yield decode_image(intensity.read_bytes(), str(intensity)), files.read_rgb(rgb)


def read_bag_pairs(path: Path, given_topics: Mapping[str, str]) -> ImagePairs:
    """Yield at most `MAX_PAIR_COUNT` evenly spaced pairs of images with matching stamps."""
    with BagReader(path) as bag:
        topics = find_topics(bag, given_topics, ("intensity", "rgb"))
        synchronizer = Synchronizer(Settings(colour_wait=0.4), lambda cause, message: None)
        add = {topics["intensity"]: synchronizer.add_depth, topics["rgb"]: synchronizer.add_colour}
        messages = tqdm(bag.read_messages(add), total=sum(bag.counts[t] for t in add), disable=None)
        pairs = (pair for topic, time, message in messages for pair in add[topic](message, time))
        stride = -(-bag.counts[topics["intensity"]] // MAX_PAIR_COUNT)
        for index, (intensity, colour) in enumerate(pairs):
            if colour and index % stride == 0:
                message = decompress_message(intensity.message)
                is_wide = getattr(message, "encoding", "").startswith(("16", "32", "mono16"))
                yield (decode_depth if is_wide else decode_rgb)(message), decode_rgb(colour.message)
