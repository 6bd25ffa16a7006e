"""The operators as PyTorch sees them: registration, autograd and sharding."""
