"""Fast paths for CUDA. Each applies by what a layer is, and can be turned off."""
