"""What proves the CUDA path without a GPU: NVRTC, an emulator, and a stand-in for CuPy."""
