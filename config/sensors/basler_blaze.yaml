# Basler blaze, started with my_blaze.launch.py. From pylon-ros-camera 90d2a89 (humble).
# Untried on hardware.
rviz_frame: pylon_camera
topics:
  # The depth map is stretched over the camera's working range, and the cloud is in metres.
  depth: /my_blaze/pylon_ros2_camera_node/blaze_cloud
  depth_info: /my_blaze/pylon_ros2_camera_node/blaze_camera_info
  amplitude: /my_blaze/pylon_ros2_camera_node/blaze_intensity
  confidence: /my_blaze/pylon_ros2_camera_node/blaze_confidence
  rgb: none
