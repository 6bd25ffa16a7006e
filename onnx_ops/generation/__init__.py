"""Text generation from an exported folder."""

DEFAULT_NEW_TOKENS = 32
