# Included at the top of llama.cpp's CMake project. llama-cpp-python forces this option on in the CMake cache, though
# Python never loads the library. A normal variable hides the cached one.
set(LLAMA_BUILD_COMMON OFF)
