"""Our kernels in place of PyTorch's own attention, for training and for export."""
