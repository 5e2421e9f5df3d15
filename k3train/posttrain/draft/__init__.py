"""Tunes the multi-token prediction (MTP) layer into an EAGLE-3 draft for the frozen model.

In speculative decoding the draft proposes a *chain* of tokens, one for each unrolled *step*, and the model verifies
them in one pass.
"""
