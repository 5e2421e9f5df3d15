"""The adapter for FlashAttention 4."""
