"""This host's cores, memory, GPUs and shared memory."""
