"""The `dmsr_bag_topics` executable: reads a bag for the launch file, whose Python cannot."""

import json
import sys
from pathlib import Path

from dmsr_ros.bags.reader import BagReader
from dmsr_ros.bags.topics import find_camera_topics
from dmsr_ros.settings import Settings


def main() -> int:
    """Given a bag and topics by role in JSON, print [topics by role, frame id, all topics]."""
    path, named_topics = sys.argv[1:]
    try:
        with BagReader(Path(path)) as bag:
            topics = find_camera_topics(bag, json.loads(named_topics), Settings())
            frame_id = bag.read_first_message(topics.get("rgb", topics["depth"])).header.frame_id
            print(json.dumps([topics, frame_id, list(bag.topics)]))
    except (ValueError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
