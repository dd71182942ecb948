"""What the two GPU backends share: buffers, weight packing and the order of launches.

Each function takes `kernels`, the backend's module of launchers for the same op.
"""
