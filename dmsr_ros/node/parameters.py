"""`Settings` as ROS parameters."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from rcl_interfaces import msg
from rclpy.node import Node

from dmsr_ros.settings import Settings

DYNAMIC_PARAMETERS = (
    *("min_depth", "max_depth", "min_confidence", "confidence_mask", "min_output_confidence"),
    *("model", "cloud_stride", "temporal", "depth_offset", "sync_offset", "calibration"),
)
_BUILTIN_PREFIXES = ("use_sim_time", "start_type_description_service", "qos_overrides.")


def declare_settings(node: Node) -> Settings:
    """Declare every setting on `node`, which must have declared its overrides automatically.

    rclpy would refuse 1 for 1.0 and ignore a misspelt name, so `Settings` validates instead.
    Raises `ValueError` for an invalid value.
    """
    overrides = {}
    for name, parameter in node.get_parameters_by_prefix("").items():
        if name in Settings.__dataclass_fields__:
            overrides[name] = parameter.value
            node.undeclare_parameter(name)
        elif not name.startswith(_BUILTIN_PREFIXES):
            try:
                Settings.from_mapping({name: parameter.value})
            except ValueError as error:  # a file under /** may hold other nodes' parameters too
                node.get_logger().warning(str(error))
    settings = Settings(**{name: value for name, value in overrides.items() if value is not None})
    for option in fields(Settings):
        value, limits = getattr(settings, option.name), option.metadata["limits"]
        descriptor = msg.ParameterDescriptor(
            description=option.metadata["description"],
            additional_constraints=", ".join(option.metadata["choices"]),
            read_only=option.name not in DYNAMIC_PARAMETERS,
            dynamic_typing=option.name in DYNAMIC_PARAMETERS,  # accepts 5 for 5.0
        )
        if limits:
            bounds = dict(zip(("from_value", "to_value"), map(type(value), limits), strict=True))
            if isinstance(value, float):
                descriptor.floating_point_range = [msg.FloatingPointRange(**bounds)]
            else:
                descriptor.integer_range = [msg.IntegerRange(**bounds, step=1)]
        node.declare_parameter(option.name, value, descriptor, ignore_override=True)
    return settings


def watch_parameters(node: Node, apply_changes: Callable[[dict[str, Any]], None]) -> None:
    """Pass changed `DYNAMIC_PARAMETERS` to `apply_changes`, which refuses them by raising."""

    def validate_request(parameters: list[Any]) -> msg.SetParametersResult:
        try:
            if changes := {p.name: p.value for p in parameters if p.name in DYNAMIC_PARAMETERS}:
                apply_changes(changes)
        except Exception as error:  # whatever a damaged file raises, the node goes on
            return msg.SetParametersResult(successful=False, reason=str(error) or repr(error))
        return msg.SetParametersResult(successful=True)

    node.add_on_set_parameters_callback(validate_request)
