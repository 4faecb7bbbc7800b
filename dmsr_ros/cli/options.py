"""Options that several commands share."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from yaml import SafeLoader

from dmsr_ros.models import MODELS
from dmsr_ros.settings import BACKENDS, Settings
from dmsr_ros.settings.configuration import read_parameters, read_preset
from dmsr_ros.utils.errors import InputError

MODEL_HELP = f"{', '.join(MODELS)}, or a file from `dmsr train`"
_ROS_PARAMETERS = ("use_sim_time", "start_type_description_service", "qos_overrides")


def add_settings_arguments(parser: argparse.ArgumentParser, *, model: bool = True) -> None:
    if model:
        parser.add_argument("--model", help=MODEL_HELP)
    parser.add_argument("--backend", choices=BACKENDS)
    parser.add_argument(
        "--calibration", metavar="DIR", help="a calibration directory, or Kalibr's camchain"
    )
    parser.add_argument("--sensor", default="", help="a preset, as in the launch file")
    parser.add_argument("--config", type=Path, metavar="FILE", help="the node's parameter file")
    parser.add_argument(
        "-p",
        "--param",
        action="append",
        default=[],
        metavar="NAME:=VALUE",
        help="any parameter of the node",
    )


def read_settings(
    options: argparse.Namespace, defaults: Mapping[str, Any] | None = None, **overrides: Any
) -> Settings:
    """Merge, in rising priority: `defaults`, --sensor, --config, -p, other flags, `overrides`."""
    values = {**(defaults or {}), **read_preset(options.sensor).parameters}
    if options.config:
        parameters = read_parameters(options.config)
        values |= {k: v for k, v in parameters.items() if not str(k).startswith(_ROS_PARAMETERS)}
    for assignment in options.param:
        name, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise InputError(f"--param {assignment}: write NAME:=VALUE")
        name = name.rstrip(": ")
        is_bool = isinstance(getattr(Settings, name, None), bool)
        values[name] = SafeLoader.bool_values.get(text.lower(), text) if is_bool else text
    for name in ("model", "backend", "calibration"):
        if value := getattr(options, name, None):
            values[name] = value
    return Settings.from_mapping(values | overrides)


def add_topic_arguments(parser: argparse.ArgumentParser, *roles: str) -> None:
    group = parser.add_argument_group("topics", "needed only if a role has several candidates")
    for role in roles:
        group.add_argument(f"--{role.replace('_', '-')}-topic", default="", metavar="TOPIC")


def read_topics(options: argparse.Namespace) -> dict[str, str]:
    """Return topics by role: those of the --ROLE-topic flags, and otherwise the preset's."""
    topics = dict(read_preset(getattr(options, "sensor", "")).topics)
    for name, topic in vars(options).items():
        if name.endswith("_topic") and topic:
            topics[name.removesuffix("_topic")] = topic
    return topics


def parse_image_size(text: str) -> tuple[int, int]:
    """Parse WIDTHxHEIGHT."""
    width, height = map(int, text.lower().split("x"))
    return width, height
