# Sipeed MaixSense A010. From MaixSense_ROS 34c2fac. Untried on hardware.
# First send the camera AT+UNIT=9 and AT+SAVE: its factory coding of distance is not linear.
rviz_frame: tof
topics:
  depth: /cloud
  rgb: none
parameters:
  depth_scale: 9.0  # the driver takes each count for 1 mm, whatever the unit
  max_depth: 2.29   # the highest count also encodes every greater distance
