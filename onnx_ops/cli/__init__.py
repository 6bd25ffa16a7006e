"""The `te-softmax` command, one module for each of its commands."""
