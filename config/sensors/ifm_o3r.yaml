# ifm O3R, with the driver's 2D and 3D example. From ifm3d-ros2 397ad95. Untried on hardware.
rviz_frame: camera_2d_optical_link
topics:
  depth: /ifm3d/camera_3d/distance
  confidence: /ifm3d/camera_3d/confidence
  amplitude: /ifm3d/camera_3d/amplitude
  rgb: /ifm3d/camera_2d/rgb
parameters:
  depth_is_radial: true
  confidence_mask: 1
  restamp: true  # better: set the driver's use_timestamp_from_device to false, and this too
