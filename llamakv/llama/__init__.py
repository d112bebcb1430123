"""The only code that touches ctypes or the private names of llama-cpp-python."""
