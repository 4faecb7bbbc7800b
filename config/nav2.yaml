# Merge into your Nav2 parameters, on Humble, Jazzy or Lyrical. docs/nav2.md explains them.
local_costmap:
  local_costmap:
    ros__parameters:
      # Metres. The rolling window must extend to obstacle_max_range; Nav2's own is 3 x 3.
      width: 7
      height: 7
      plugins: [voxel_layer, inflation_layer]
      voxel_layer:
        plugin: nav2_costmap_2d::VoxelLayer
        z_resolution: 0.125
        z_voxels: 16
        max_obstacle_height: 2.0
        # Nav2 drops points outside a source's heights before ray tracing. The floor must clear
        # but not mark, so the topic is listed as two sources.
        observation_sources: tof_marking tof_clearing
        tof_marking:
          topic: /upsampled/obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: 0.05
          max_obstacle_height: 2.0
          obstacle_max_range: 3.5
          expected_update_rate: 0.5  # seconds; without it Nav2 does not detect a timeout
        tof_clearing:
          topic: /upsampled/obstacles
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -1.0
          max_obstacle_height: 10.0
          raytrace_max_range: 4.0
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer

collision_monitor:
  ros__parameters:
    base_frame_id: base_footprint  # on the floor, since the heights below are measured from it
    odom_frame_id: odom
    cmd_vel_in_topic: cmd_vel_smoothed
    cmd_vel_out_topic: cmd_vel
    # On an older cloud, Jazzy and later stop the robot. Humble ignores it: there, set 5.0.
    source_timeout: 0.5
    polygons: [approach]
    approach:
      type: polygon
      action_type: approach
      footprint_topic: /local_costmap/published_footprint
      time_before_collision: 1.2
      # React to three points or more. A 30 mm object at 1.2 m gives little more than that.
      min_points: 3
      max_points: 2  # Humble's name. Later releases let it override min_points: change both
    observation_sources: [tof]
    tof:
      type: pointcloud
      topic: /upsampled/obstacles
      min_height: 0.05
      max_height: 2.0
