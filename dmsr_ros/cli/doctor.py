"""Check the installation, the backends and, if a camera is running, its topics."""

import argparse
from collections.abc import Iterator

from dmsr_ros.cli.options import (
    add_settings_arguments,
    add_topic_arguments,
    read_settings,
    read_topics,
)
from dmsr_ros.node.installation_check import Finding, check_libraries, check_models, check_runtimes
from dmsr_ros.settings.configuration import INPUT_TOPICS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    add_topic_arguments(parser, *INPUT_TOPICS)


def run_command(options: argparse.Namespace) -> None:
    fault_count = 0
    for finding in _run_checks(options):
        print(f"{finding.level:5} {finding.subject}: {finding.text}", flush=True)
        fault_count += finding.level == "FAULT"
    if fault_count:
        raise ValueError(f"{fault_count} of the checks failed")


def _run_checks(options: argparse.Namespace) -> Iterator[Finding]:
    settings = read_settings(options)
    yield from (libraries := list(check_libraries()))
    if any(finding.level == "FAULT" for finding in libraries):
        return
    yield from check_runtimes()
    yield from check_models(settings)
    if any(finding[:2] == ("ok", "rclpy") for finding in libraries):
        from dmsr_ros.node.camera_check import check_camera, check_middleware

        yield check_middleware()
        yield from check_camera(settings, read_topics(options))
