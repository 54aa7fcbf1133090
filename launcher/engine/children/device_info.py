"""A child that prints what MLX says about its default device."""

import json

import mlx.core as mx

if __name__ == "__main__":
    print(json.dumps(mx.device_info()))
