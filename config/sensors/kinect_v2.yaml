# Kinect v2. From krepa098/kinect2_ros2 3bc7974. Untried on hardware.
# The driver needs your own calibration in its calib_path, or it publishes a zero baseline.
# kinect2_bridge_launch.yaml sets its parameter publish_tf; with `ros2 run`, add -p publish_tf:=true.
rviz_frame: kinect2_rgb_optical_frame
topics:
  depth: /kinect2/sd/image_depth
  amplitude: /kinect2/sd/image_ir
  rgb: /kinect2/qhd/image_color
