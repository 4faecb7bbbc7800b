"""File access: atomic writes, packaged resources and YAML."""

import fcntl
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from dmsr_ros.utils.errors import InputError

TEMPORARY_SUFFIX = ".dmsr-unfinished"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success."""
    # The name is visible and fixed, so the next run removes what a killed process left.
    with _lock_directory(path.with_name(path.name + TEMPORARY_SUFFIX)) as directory:
        temporary_path = directory / path.name
        try:
            yield temporary_path
            if path.is_file():  # a power failure must not lose both the old and the new file
                with temporary_path.open("rb") as file:
                    os.fsync(file.fileno())
        except OSError as error:
            if error.errno and not error.filename:
                error.filename = str(path)
            raise
        temporary_path.replace(path)


def write_file(path: Path, data: bytes) -> None:
    """Write atomically. Unlike NumPy's and OpenCV's writers, this always reports a full disk."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[Path]:
    """Take an exclusive `flock` in `directory`, yield an empty subdirectory, then remove both."""
    lock_path, work_directory = directory / "lock", directory / "work"
    directory.parent.mkdir(parents=True, exist_ok=True)
    if directory.is_symlink():  # a dangling link would make the loop endless
        directory.unlink()
    while True:  # the previous holder may remove the directory or the lock at any step
        with suppress(FileExistsError):
            directory.mkdir()
        with suppress(FileNotFoundError):
            lock_file = lock_path.open("a")
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if os.fstat(lock_file.fileno()).st_nlink:
                break
            lock_file.close()
    with lock_file:
        try:
            shutil.rmtree(work_directory, ignore_errors=True)
            work_directory.mkdir()
            yield work_directory
        finally:
            shutil.rmtree(work_directory, ignore_errors=True)
            lock_path.unlink(missing_ok=True)
            with suppress(OSError):  # not empty if the next holder has entered
                directory.rmdir()


def get_resource_directory(name: str) -> Path:
    """`weights` or `config`: inside an installed package, and beside the package in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "shipped" / name
    return installed if installed.is_dir() else package.parent / name


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, count in Counter(key.value for key, _ in node.value).items():
            if count > 1:
                raise InputError(f"{key!r} is given twice")
        return super().construct_mapping(node, deep)


_YamlLoader.add_constructor("tag:yaml.org,2002:opencv-matrix", _YamlLoader.construct_mapping)


@contextmanager
def open_yaml(path: Path, *, expected: str = "") -> Iterator[dict[str, Any]]:
    """Yield the file's mapping. Parsing errors, also in the block, raise `InputError` with `path`.

    `expected` names the format, for the message about a file that has another.
    """
    hint = f"; expected {expected}" if expected else ""
    try:
        # PyYAML rejects OpenCV's header, all tabs, and the no-break spaces of pasted text.
        data = re.sub(b"\t|\xc2\xa0", b" ", path.read_bytes().replace(b"%YAML:", b"#"))
        documents = [entries for entries in yaml.load_all(data, _YamlLoader) if entries is not None]
        if len(documents) != 1 or not isinstance(documents[0], dict):
            raise InputError(f"it must hold one document of `name: value` entries{hint}")
        yield documents[0]
    except KeyError as error:
        raise InputError(f"{path} has no entry {error}{hint}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not YAML (indent with spaces){hint}: {error}") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{path}: {error}") from error
