"""What the GPU targets share, and the CUDA, ROCm and Vulkan targets themselves."""
