# Analog Devices ADTF3175D. From adi_3dtof_adtf31xx 9045b06 (humble-devel). Untried on hardware.
# With the driver's compression on, add /compressedDepth to each image's topic.
rviz_frame: cam1_adtf31xx_optical
topics:
  depth: /cam1/depth_image
  amplitude: /cam1/ab_image
  rgb: none
parameters:
  depth_is_radial: true
