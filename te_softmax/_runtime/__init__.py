"""How a torch operator reaches the native library."""
