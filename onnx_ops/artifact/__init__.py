"""The exported folder: its manifest and tokenizer, and writing it safely."""
