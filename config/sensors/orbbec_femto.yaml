# Orbbec Femto Bolt and Mega. From OrbbecSDK_ROS2 a7ccc5c4. Untried on hardware.
rviz_frame: camera_color_optical_frame
topics:
  depth: /camera/depth/image_raw
  amplitude: /camera/ir/image_raw  # with the driver's depth_registration on, set it to none
  rgb: /camera/color/image_raw
