"""Texts to vectors or logits, with an exported encoder."""
