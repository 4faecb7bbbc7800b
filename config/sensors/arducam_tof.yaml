# Arducam ToF Camera, 240x180, with its example node. From Arducam_tof_camera 1f4cf87.
# Untried on hardware.
topics:
  depth: /point_cloud
  rgb: none
parameters:
  # The cloud is one row, and leaves out what was not measured.
  depth_width: 240
  depth_height: 180
  # The driver labels its points `map`, though their axes are optical. Give the robot this frame.
  output_frame: arducam_optical_frame
