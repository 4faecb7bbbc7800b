# Azure Kinect. From Azure_Kinect_ROS_Driver 6ffb95a (humble). Untried on hardware.
rviz_frame: rgb_camera_link
topics:
  depth: /depth/image_raw
  amplitude: /ir/image_raw
  rgb: /rgb/image_raw
parameters:
  output_width: 1280  # the driver's launch file sends 2048x1536
