# Luxonis OAK-D SR PoE, started with sr_poe_rgbd_pcl.launch.py. From depthai-ros 9132443 (humble).
# Untried on hardware. That is driver v2. Kilted and later install v3, which has not been checked.
rviz_frame: oak_right_camera_optical_frame
topics:
  depth: /oak/tof/image_raw
  # The device aligns depth to the right camera, while tof/camera_info still describes the ToF.
  depth_info: /oak/right/camera_info
  rgb: /oak/right/image_rect
parameters:
  depth_geometry: rectified
