"""Text generation from an exported folder."""
