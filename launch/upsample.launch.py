"""Start the node and, optionally, bag playback and RViz."""

from pathlib import Path

from launch import LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    OpaqueFunction,
    RegisterEventHandler,
    Shutdown,
)
from launch.event_handlers import OnProcessIO
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue
from launch_ros.substitutions import ExecutableInPackage

from dmsr_ros.node.launch_plan import READY_MESSAGE, plan_launch
from dmsr_ros.settings.configuration import INPUT_TOPICS, NODE_NAME, list_sensor_names

ARGUMENTS = {
    "depth_topic": "Depth image, raw or compressed, or a PointCloud2",
    "depth_info_topic": "Its CameraInfo; by default camera_info beside the image",
    "rgb_topic": "Colour image, raw or compressed; none leaves out a preset's or a bag's",
    "rgb_info_topic": "Its CameraInfo; by default camera_info beside the image",
    "confidence_topic": "Read if min_confidence or confidence_mask is set",
    "amplitude_topic": "The depth camera's amplitude (IR) image; none leaves out a preset's",
    "namespace": "Of the node, its output and relative topic names",
    "sensor": f"Preset of topics and parameters: {', '.join(list_sensor_names())}",
    "config": "Parameter file, which overrides the preset; see config/upsample.yaml",
    "model": "A model's name, or a file from `dmsr train`",
    "backend": "auto, tensorrt, cuda or cpu",
    "sync": "nearest, approximate or exact",
    "allow_fallback": "false publishes nothing when colour or the network is missing",
    "calibration": "Calibration directory, used instead of CameraInfo and TF",
    "bag": "Replay this bag with simulated time; its topics are detected",
    "rviz": "true shows input and output side by side",
    "fixed_frame": "RViz's fixed frame; with a bag, the colour camera's by default",
}


def shut_down_on_failure(event, _context):
    return [Shutdown(reason="the bag cannot be played")] if event.returncode else []


def create_player_handler(node, command):
    """Return an event handler that runs `command` once `node` has finished compiling."""
    player = ExecuteProcess(cmd=command, output="screen", on_exit=shut_down_on_failure)
    return RegisterEventHandler(
        OnProcessIO(
            target_action=node,
            on_stderr=lambda event: player if READY_MESSAGE.encode() in event.text else None,
        )
    )


def create_actions(context):
    arguments = {name: context.launch_configurations[name] for name in ARGUMENTS}
    bag_reader = ExecutableInPackage("dmsr_bag_topics", "dmsr_ros")
    plan = plan_launch(arguments, [bag_reader.perform(context)] if arguments["bag"] else [])
    actions = [
        Node(
            package="dmsr_ros",
            executable="upsample_node",
            name=NODE_NAME,
            namespace=plan.namespace or None,
            # The explicit type keeps launch from parsing a string such as "1" or "on" as YAML.
            parameters=[
                {k: ParameterValue(v, value_type=type(v)) for k, v in plan.parameters.items()}
            ],
            remappings=[(INPUT_TOPICS[role], topic) for role, topic in plan.topics.items()],
            output="screen",
            on_exit=Shutdown(),
        )
    ]
    if plan.player_command:
        actions.insert(0, create_player_handler(actions[0], plan.player_command))
    if plan.rviz:
        actions.append(
            Node(
                package="rviz2",
                executable="rviz2",
                namespace=plan.namespace or None,
                arguments=[
                    "-d",
                    str(Path(__file__).parents[1] / "config" / "upsample.rviz"),
                    *plan.rviz_options,
                ],
                parameters=[{"use_sim_time": bool(plan.player_command)}],
                remappings=[(INPUT_TOPICS[role], topic) for role, topic in plan.topics.items()],
            )
        )
    return actions


def generate_launch_description():
    declared = [
        DeclareLaunchArgument(name, default_value="", description=text)
        for name, text in ARGUMENTS.items()
    ]
    return LaunchDescription([*declared, OpaqueFunction(function=create_actions)])
