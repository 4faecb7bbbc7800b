# The common parameters, at their defaults. Copy this file and pass it as config:=PATH.
# docs/node.md lists them all.
/**:
  ros__parameters:
    model: realtime
    backend: auto         # tensorrt, cuda or cpu
    allow_fallback: true  # continue if colour is lost or the network fails
    sync: nearest         # approximate or exact
    sync_tolerance: 0.0   # seconds; 0 follows the colour rate
    depth_scale: 0.0      # metres per unit; 0 is mm for integers and m for floats
    calibration: ""       # a directory, used instead of CameraInfo and TF
    temporal: true        # temporal filter, against noise and flicker
    output_width: 0       # 0 is the colour image's
    rectify: false        # undistort the outputs, as mappers need
    cloud_stride: 1
