"""The shapes at which attention is measured."""

# batch, heads, key heads, length, head size, causal
PREFILL = [
    (32, 12, 12, 128, 64, False),
    (32, 16, 16, 512, 64, False),
    (8, 12, 12, 1024, 64, True),
    (4, 32, 8, 2048, 128, True),
    (2, 32, 8, 8192, 128, True),
]
MORE_PREFILL = [
    (1, 12, 12, 384, 64, False),
    (64, 12, 12, 197, 64, False),
    (4, 16, 16, 4096, 64, False),
    (16, 14, 2, 700, 64, True),
    (16, 16, 16, 256, 128, False),
    (8, 16, 16, 512, 128, True),
    (1, 28, 4, 3000, 128, True),
    (2, 8, 4, 4096, 256, True),
]
# batch, heads, key heads, cached, head size
DECODE = [
    (1, 12, 12, 1024, 64),
    (32, 12, 12, 1024, 64),
    (1, 32, 8, 32768, 128),
    (32, 32, 8, 4096, 128),
]
MORE_DECODE = [
    (1, 32, 8, 2000, 128),
    (5, 14, 2, 9000, 64),
    (35, 32, 8, 1500, 128),
    (256, 12, 12, 100, 64),
    (2, 32, 1, 16384, 128),
]
