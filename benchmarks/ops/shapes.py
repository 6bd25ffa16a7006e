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

# From here on: batch, heads, key heads, length, head size, and any setting. The heads are those of
# the model named.
CAUSAL = [shape[:5] for shape in PREFILL if shape[5]]
# The setting is the documents' median length.
DOCUMENTS = [
    (1, 32, 8, 8192, 128, 1000),  # Llama 3 8B
    (4, 28, 4, 4096, 128, 500),  # Qwen2.5 7B
    (8, 32, 8, 2048, 64, 200),  # Llama 3.2 1B
]
WINDOWS = [
    (1, 32, 8, 8192, 128, 4096),  # Mistral 7B
    (2, 32, 16, 4096, 128, 1024),  # Gemma 3 27B
    (2, 64, 8, 4096, 64, 128),  # gpt-oss
]
BLOCKS = [
    (4, 12, 12, 4096, 64, "global"),  # BigBird
    (1, 32, 8, 8192, 128, "strided"),  # Phi-3-small
    (1, 32, 8, 16384, 128, "selected"),  # Llama 3 8B
]
FULL_MATRIX = [
    (32, 12, 12, 512, 64),  # T5-base
    (8, 32, 32, 1024, 128),  # T5-3B
    (4, 32, 32, 2048, 64),  # Flan-T5-XL
]
HEAD_256 = [
    (4, 16, 16, 2048, 256),  # Gemma 7B
    (2, 16, 8, 4096, 256),  # Gemma 2 9B
    (1, 16, 2, 8192, 256),  # Qwen3-Next
]
HEAD_192 = [
    (2, 64, 64, 2048, 192),  # Kimi K2
    (1, 128, 128, 4096, 192),  # DeepSeek-V3
    (2, 16, 16, 8192, 192),  # DeepSeek-V2-Lite
]
# The setting is whether it is causal.
LONG = [
    (1, 24, 24, 6144, 128, False),  # FLUX.1
    (2, 32, 8, 8192, 128, True),  # Llama 3 8B
    (1, 28, 4, 16384, 128, True),  # Qwen2.5 7B
]
# The setting is the cap.
LONG_CAPPED = [
    (2, 32, 16, 6144, 128, 50.0),  # Gemma 2 27B
    (1, 32, 16, 8192, 128, 50.0),
    (1, 48, 8, 8192, 128, 30.0),  # Grok-1
]
# By the keyword that is added to a causal pass.
OVER_PLAIN = {
    "softcap": [
        (2, 16, 8, 4096, 256),  # Gemma 2 9B
        (4, 32, 16, 2048, 128),  # Gemma 2 27B
        (1, 48, 8, 8192, 128),  # Grok-1
    ],
    "alibi_slopes": [
        (8, 16, 16, 2048, 64),  # BLOOM 560M
        (4, 32, 32, 2048, 128),  # MPT 7B
        (2, 40, 40, 4096, 128),  # Baichuan 13B
    ],
    "sinks": [
        (8, 64, 8, 1024, 64),  # gpt-oss
        (1, 64, 8, 8192, 64),
        (4, 32, 8, 2048, 128),  # Llama 3 8B
    ],
    "invariant": CAUSAL,
}
# heads, key heads, head size: Llama 3.2 1B, Llama 3 8B and Qwen2.5 7B
MIXED = [(32, 8, 64), (32, 8, 128), (28, 4, 128)]
# heads, key heads, cached, head size: GPT-2, Llama 3 8B and Qwen2.5 7B
INVARIANT_DECODE = [(12, 12, 1024, 64), (32, 8, 4096, 128), (28, 4, 16384, 128)]
INT8_DECODE = [(32, 32, 8, 4096, 128), (32, 32, 8, 4096, 64), (32, 12, 12, 4096, 64)]
