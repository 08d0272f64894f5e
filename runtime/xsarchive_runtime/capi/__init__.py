"""The C interface: the kernels of the native library, and the image that they read."""
