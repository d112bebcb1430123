"""A build backend with no dependencies, for the installer's tests: a real build of llama.cpp takes minutes."""

import os
import zipfile
from pathlib import Path


def write_wheel(folder, name, version, source, metadata=""):
    module = name.removesuffix("_python")
    path, info = Path(folder, f"{name}-{version}-py3-none-any.whl"), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{module}.py", source)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", f"{module}.py,,\n{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")
    return path.name


def write_llama_cpp(folder, origin, version="0.3.38", runs=True):
    source = f"origin = {origin!r}\ndef llama_backend_init(): assert {runs}\n"
    return write_wheel(folder, "llama_cpp_python", version, source)


def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    with zipfile.ZipFile(Path(metadata_directory, write_llama_cpp(metadata_directory, ""))) as wheel:
        wheel.extractall(metadata_directory)
    return "llama_cpp_python-0.3.38.dist-info"


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    """llama-cpp-python, which remembers what CMake would have been told."""
    if failure := os.environ.get("BUILD_FAILURE"):
        raise SystemExit(failure)
    return write_llama_cpp(wheel_directory, f"compiled with {os.environ['SKBUILD_CMAKE_DEFINE']}")


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    """The checkout."""
    metadata = "Requires-Dist: llama-cpp-python>=0.3.38\nProvides-Extra: tables\n"
    return write_wheel(wheel_directory, "checkout", "1", "", metadata)
