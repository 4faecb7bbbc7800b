# SICK safeVisionary2. From sick_safevisionary_ros2 75bf1d8 and sick_safevisionary_base 241f524.
# Untried on hardware.
rviz_frame: camera
topics:
  # Not the depth image: the coefficients in its CameraInfo undo distortion, where ROS's apply it.
  depth: /sick_safevisionary/points
  rgb: none
