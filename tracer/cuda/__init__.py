"""CUDA: the device's timeline, start-up, contexts and copies. `api.Cuda` is the only door to the GPU."""
