"""The only code that uses ctypes, or the private names of llama-cpp-python."""
