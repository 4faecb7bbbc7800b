"""Weights files: one ONNX graph each, whose metadata describes its network and its training."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from dmsr_ros.models import check_format
from dmsr_ros.utils.errors import InputError

METADATA_KEY = "dmsr_ros"
TRUNK_SCOPE = "/trunk"  # in the name of every node that may run at reduced precision
_BLANK_CHECKSUM = "0" * 64  # the placeholder over which the checksum is computed


@dataclass(frozen=True)
class Weights:
    """The contents of a weights file. `inputs` are the names of the graph's inputs."""

    path: Path
    serialized: bytes
    inputs: tuple[str, ...]
    channels: int  # of the output: depth in metres, then any probabilities
    description: dict[str, Any]  # format, architecture, options, command, trained_on, sha256

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.serialized).hexdigest()

    def parameters(self) -> dict[str, np.ndarray]:
        """Return the graph's initializers by name."""
        graph = onnx.load_model_from_string(self.serialized).graph
        return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


def serialize_weights(model: onnx.ModelProto, description: dict[str, Any]) -> bytes:
    """Return the contents of a weights file, with a SHA-256 checksum over all of it."""
    metadata = json.dumps(description | {"sha256": _BLANK_CHECKSUM})
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata})
    blank = model.SerializeToString()
    before, _, after = blank.rpartition(_BLANK_CHECKSUM.encode())
    return bytes(before + hashlib.sha256(blank).hexdigest().encode() + after)


def read_weights(path: Path) -> Weights:
    """Read a weights file. Only protobuf and JSON are parsed: nothing in it is executed.

    Raises `InputError` if it is damaged, and `ValueError` if its format is too new.
    """
    serialized = path.read_bytes()
    try:
        model = onnx.load_model_from_string(serialized)
        description = json.loads({e.key: e.value for e in model.metadata_props}[METADATA_KEY])
        channels = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    except (DecodeError, LookupError, ValueError) as error:
        raise InputError(f"{path} is damaged, or no weights file from `dmsr train`") from error
    check_format(path, description)
    if checksum := str(description.get("sha256", "")):  # files from 0.2.0 have none
        blank = serialized.replace(checksum.encode(), _BLANK_CHECKSUM.encode(), 1)
        if hashlib.sha256(blank).hexdigest() != checksum:
            raise InputError(f"{path} is damaged: its checksum is wrong. Copy or install it again")
    inputs = tuple(tensor.name for tensor in model.graph.input)
    return Weights(path, serialized, inputs, channels, description)
