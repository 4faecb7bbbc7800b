# Sipeed MaixSense A075. From MaixSense_ROS 34c2fac. Untried on hardware.
rviz_frame: tof
topics:
  depth: /cloud  # its points carry the amplitude
  rgb: none      # the driver publishes no calibration for /rgb
parameters:
  restamp: true  # the driver stamps with a device counter, and has no option for ROS time
