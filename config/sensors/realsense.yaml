# RealSense D400 series. From realsense-ros 1cbd81be. Untried on hardware.
rviz_frame: camera_color_optical_frame
topics:
  depth: /camera/camera/depth/image_rect_raw
  rgb: /camera/camera/color/image_raw
