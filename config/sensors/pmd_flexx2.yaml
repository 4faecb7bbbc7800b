# pmd flexx2, first stream. From pmd-royale-ros 41e24e7. Untried on hardware.
rviz_frame: pmd_royale_ros_camera_node_optical_frame
topics:
  depth: /pmd_royale_ros_camera_node/depth_image_0
  amplitude: /pmd_royale_ros_camera_node/gray_image_0
  rgb: none
