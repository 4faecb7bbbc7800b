# Gazebo's rgbd_camera, bridged under the topic rgbd_camera. From gz-sensors 9ba02f2.
# Untried on hardware or in the simulator.
topics:
  depth: /rgbd_camera/depth_image
  rgb: /rgbd_camera/image
parameters:
  # Gazebo stamps images with the sensor's x-forward frame, in which our z-forward clouds would be
  # rotated. Give the robot a frame of this name: the camera's, rotated by rpy -1.5708 0 -1.5708.
  output_frame: camera_optical_frame
