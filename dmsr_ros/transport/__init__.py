"""ROS messages to frames and back. Duck-typed, so that the node and the bag tools share it."""
