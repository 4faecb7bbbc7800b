"""The ROS node and its tools: the only package that imports rclpy."""
