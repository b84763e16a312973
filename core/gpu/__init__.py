"""The same groups as PTX kernels for NVIDIA GPUs. See docs/gpu.md."""
