"""The GPUs that llama.cpp sees. Run as a module, it prints them, which is how `scripts/with_gpu.py` looks for one."""

import ctypes

import llama_cpp

from llamakv.llamacpp.metadata import ggml_function

# From ggml-backend.h: a card with memory of its own, and one that shares the host's.
_GPU_TYPES = (1, 2)


def gpus():
    """Return each GPU's description by its name, such as "Vulkan0" or "CUDA0"."""
    llama_cpp.llama_backend_init()
    count = ggml_function("ggml_backend_dev_count", ctypes.c_size_t)
    get = ggml_function("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    type_of = ggml_function("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)
    name = ggml_function("ggml_backend_dev_name", ctypes.c_char_p, ctypes.c_void_p)
    describe = ggml_function("ggml_backend_dev_description", ctypes.c_char_p, ctypes.c_void_p)
    devices = [device for device in map(get, range(count())) if type_of(device) in _GPU_TYPES]
    return {name(device).decode(): describe(device).decode() for device in devices}


if __name__ == "__main__":
    print(", ".join(f"{name}, {description}" for name, description in gpus().items()))
