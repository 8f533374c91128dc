"""Any GPU that has Vulkan, through SPIR-V."""
