"""Missing kernels: how PyTorch words them, what to say of them, and exact ways round them."""
