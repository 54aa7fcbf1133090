"""Every kind of layer on stock MLX operations. This is what runs on Metal and on the CPU."""
