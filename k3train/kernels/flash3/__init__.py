"""The adapter for FlashAttention 3."""
