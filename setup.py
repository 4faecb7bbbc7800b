from pathlib import Path
from xml.etree import ElementTree

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

NAME = "dmsr_ros"
manifest = ElementTree.parse("package.xml")
source = Path(__file__).resolve().parent  # colcon --symlink-install runs a link to this file
lines = (source / "requirements/runtime.txt").read_text().splitlines()
requirements = [line for line in lines if not line.startswith("#")]


class BuildWithShippedFiles(build_py):
    """Copies weights and presets into the package, where every kind of install finds them."""

    def run(self):
        super().run()
        for directory in ("weights", "config"):
            self.copy_tree(directory, str(Path(self.build_lib, NAME, "shipped", directory)))


def list_data_files(directory, pattern):
    return f"share/{NAME}/{directory}", sorted(map(str, Path(directory).glob(pattern)))


setup(
    name=NAME,
    version=manifest.findtext("version"),
    description=manifest.findtext("description"),
    license=manifest.findtext("license"),
    python_requires=">=3.10",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={NAME: ["py.typed"], f"{NAME}.evaluation": ["*.html"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        list_data_files("launch", "*.py"),
        list_data_files("config", "*.*"),
        list_data_files("config/sensors", "*.yaml"),
    ],
    cmdclass={"build_py": BuildWithShippedFiles},
    install_requires=[*requirements, "opencv-python-headless>=4.5"],
    extras_require={
        "torch": ["torch>=2.9"],
        "cuda-training": ["torch>=2.9", "numba-cuda"],
        "cuda": ["torch>=2.9", "numba-cuda[cu13]>=0.30"],
        "tensorrt": ["tensorrt", "cuda-bindings", "numba-cuda[cu13]>=0.30"],
        "test": ["hypothesis", "pytest"],
    },
    entry_points={
        "console_scripts": [
            f"dmsr = {NAME}.cli:main",
            f"upsample_node = {NAME}.node.main:main",
            f"dmsr_bag_topics = {NAME}.node.bag_topics:main",
        ]
    },
    zip_safe=False,
)
