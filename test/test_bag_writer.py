import resource
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import yaml

from dmsr_ros.bags.message_types import make_header, make_message
from dmsr_ros.bags.writer import BagWriter


def write_images(path):
    data = np.zeros(1 << 20, np.uint8)
    image = make_message("CompressedImage", header=make_header(0, "tof"), format="png", data=data)
    with BagWriter(path) as writer:
        for time in range(4):
            writer.write_message("/image", time, image)


@pytest.mark.parametrize("name", ["bag", "run #2/take #1?50%25"])
def test_bag_format_is_playable_on_humble(tmp_path, name):
    path = tmp_path / name
    write_images(path)
    metadata = yaml.safe_load((path / "metadata.yaml").read_text())["rosbag2_bagfile_information"]
    assert metadata["storage_identifier"] == "sqlite3"
    (topic,) = metadata["topics_with_message_count"]
    assert isinstance(topic["topic_metadata"]["offered_qos_profiles"], str)  # later, a list
    with closing(sqlite3.connect(path / metadata["relative_file_paths"][0])) as database:
        assert database.execute("SELECT COUNT(*) FROM messages").fetchone() == (4,)
    assert {file.parent for file in tmp_path.rglob("*") if file.is_file()} == {path}


@pytest.mark.parametrize("free_bytes", [0, 1 << 20, 4 << 20], ids=["opening", "writing", "closing"])
@pytest.mark.parametrize("name", ["bag", "old.bag"])
def test_full_disk_raises_os_error(tmp_path, name, free_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="cannot be written|too large"):  # noqa: RUF043
        resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes + 100, limits[1]))
        try:
            write_images(tmp_path / name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
