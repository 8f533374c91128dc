"""Put tensors in memory: bufferize the kernels, and plan the host functions' arena."""
