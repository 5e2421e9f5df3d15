"""The adapter for Moonshot's FlashKDA."""
