"""Runs Python where llama.cpp has a device to offload to: `with_gpu.py ARGUMENTS`. `make test-gpu` calls it.

If the installed llama-cpp-python sees a GPU, nothing more is needed. Otherwise this compiles llama.cpp's Vulkan backend
into `build/gpu`, once, and points llama-cpp-python at that. The backend takes a real GPU if there is one, or else
Mesa's software driver, which runs the same shaders on the CPU. The installed package is never changed.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from install import CHECKOUT, PACKAGE, cores, say

FOLDER = CHECKOUT / "build" / "gpu"
LOG = FOLDER / "build.log"
COMPILE_CPU_MINUTES = 7

Variables = dict[str, str]


class SetupError(Exception):
    """No device can be had. The message says why."""


def run(*command: str | Path) -> bool:
    """Run a command with its output in the log, and return whether it succeeded."""
    with LOG.open("a", encoding="utf-8") as log:
        print("$", *command, file=log, flush=True)
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log).returncode == 0


def device_under(variables: Variables) -> str:
    """Return the names of the GPUs that llama.cpp sees with these environment variables, which may be none."""
    command = [sys.executable, "-m", "tests.helpers.devices"]
    with LOG.open("a", encoding="utf-8") as log:
        print("$", *(f"{name}={value}" for name, value in variables.items()), *command, file=log, flush=True)
        found = subprocess.run(command, cwd=CHECKOUT, env=os.environ | variables, stdout=subprocess.PIPE, stderr=log)
    return found.stdout.decode(errors="replace").strip()


def from_conda_forge(name: str, packages: list[str], missing: str) -> Path:
    """Install packages into a folder of their own, once, and return it. `missing` says what they stand in for."""
    prefix = FOLDER / name
    finished = prefix / "finished"
    if not finished.exists():
        if not shutil.which("micromamba"):
            raise SetupError(f"{missing}; or put micromamba on the PATH, to have that fetched into {FOLDER}")
        say(f"Fetching {', '.join(packages)} from conda-forge.")
        shutil.rmtree(prefix, ignore_errors=True)
        if not run("micromamba", "create", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge", *packages):
            raise SetupError(f"{missing}, since micromamba could not fetch that")
        finished.touch()
    return prefix


def fetch_source(version: str, folder: Path) -> Path:
    """Unpack the source package of this llama-cpp-python, and return the path of the llama.cpp in it."""
    say(f"Fetching the source of {PACKAGE} {version}.")
    options = ["--no-deps", "--no-binary", PACKAGE, "--dest", str(folder)]
    if not run(sys.executable, "-m", "pip", "download", *options, f"{PACKAGE}=={version}"):
        raise SetupError(f"pip could not download the source of {PACKAGE} {version}")
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/vendor/llama.cpp"))


def trim_shaders(source: Path) -> None:
    """Leave out the shaders for optional extensions, and the optimizing of the rest, which drivers do again anyway.

    These take most of a full build's time. If llama.cpp's files change so that nothing matches, it only takes longer.
    """
    backend = source / "ggml" / "src" / "ggml-vulkan"
    edits = [
        (backend / "CMakeLists.txt", r"(?m)^ +test_shader_extension_support\([^)]*\)", ""),
        (backend / "vulkan-shaders" / "vulkan-shaders-gen.cpp", '"-O"', '"-O0"'),
    ]
    for path, pattern, replacement in edits:
        path.write_text(re.sub(pattern, replacement, path.read_text("utf-8")), "utf-8")


def configure(source: Path, build: Path) -> str:
    """Configure the build with the system's tools, or else with conda-forge's. Return the CMake that did it."""
    options = ["-S", str(source), "-B", str(build), "-DGGML_VULKAN=ON", "-DGGML_METAL=OFF", "-DLLAMA_BUILD_COMMON=OFF"]
    # The libraries are moved afterwards, and must still find each other.
    options += ["-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
    options += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG"]
    if shutil.which("cmake") and shutil.which("glslc") and run("cmake", *options):
        return "cmake"
    shutil.rmtree(build, ignore_errors=True)
    packages = ["shaderc", "spirv-headers", "libvulkan-headers", "libvulkan-loader"]
    tools = from_conda_forge(
        "tools",
        packages if shutil.which("cmake") else [*packages, "cmake"],
        "install CMake, glslc, and the headers of Vulkan and SPIR-V (Debian: cmake glslc libvulkan-dev spirv-headers)",
    )
    cmake = shutil.which("cmake") or str(tools / "bin" / "cmake")
    if not run(cmake, *options, f"-DCMAKE_PREFIX_PATH={tools}"):
        raise SetupError("CMake could not configure llama.cpp, which needs make and a C and a C++ compiler")
    return cmake


def vulkan_libraries() -> Path:
    """Return a folder of the installed libllama and libmtmd, beside a ggml that has the Vulkan backend."""
    installed = metadata.distribution(PACKAGE)
    libraries = FOLDER / f"lib-{installed.version}"
    if libraries.exists():
        return libraries
    with tempfile.TemporaryDirectory(dir=FOLDER) as name:
        scratch = Path(name)
        source = fetch_source(installed.version, scratch)
        trim_shaders(source)
        cmake = configure(source, scratch / "build")
        say(f"Compiling llama.cpp's Vulkan backend, once: about {max(1, round(COMPILE_CPU_MINUTES / cores()))} min.")
        if not run(cmake, "--build", scratch / "build", "--target", "ggml", "--parallel", str(cores())):
            raise SetupError("llama.cpp's Vulkan backend did not compile")
        shutil.copytree(str(installed.locate_file("llama_cpp/lib")), scratch / "lib")
        for library in (scratch / "build" / "bin").glob("libggml*"):
            shutil.copy(library, scratch / "lib")
        (scratch / "lib").rename(libraries)  # An interrupted build thus leaves nothing that looks finished.
    return libraries


def ways_to_a_device() -> Iterator[Variables]:
    """Yield environment variables that may give llama.cpp a device, best first. Each is prepared only when reached."""
    yield {}
    libraries = str(vulkan_libraries())
    vulkan = {"LLAMA_CPP_LIB_PATH": libraries, "MTMD_CPP_LIB": libraries}
    yield vulkan
    # llama.cpp takes a software device only if it is asked for by number. In single precision it rounds as little as
    # the CPU does, which lets the tests see much smaller errors.
    software = vulkan | {"GGML_VK_VISIBLE_DEVICES": "0", "GGML_VK_DISABLE_F16": "1"}
    yield software
    missing = "install a Vulkan driver for your GPU, or Mesa's software driver (Debian: mesa-vulkan-drivers)"
    driver = from_conda_forge("driver", ["mesa-lavapipe"], missing)
    yield software | {
        "VK_DRIVER_FILES": os.pathsep.join(map(str, driver.glob("share/vulkan/icd.d/*.json"))),
        # The driver needs a newer C++ library than the system's, which Python's packages would load first.
        "LD_PRELOAD": str(driver / "lib" / "libstdc++.so.6"),
    }


def find_device() -> Variables:
    """Return the environment variables under which llama.cpp has a device."""
    for variables in ways_to_a_device():
        if device := device_under(variables):
            say(f"Offloading to {device}.")
            return variables
    raise SetupError("llama.cpp found no device, even with Mesa's software driver")


def main(arguments: list[str]) -> int:
    FOLDER.mkdir(parents=True, exist_ok=True)
    LOG.write_text("")
    try:
        return subprocess.run([sys.executable, *arguments], env=os.environ | find_device()).returncode
    except SetupError as error:
        say(f"No device to offload to: {error}. See {LOG}")
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
