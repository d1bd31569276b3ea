"""Runs a model on an NVIDIA GPU: NVRTC kernels, CUDA graphs for decode steps, and tensor cores for prefill."""
