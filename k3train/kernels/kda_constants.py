"""Constants on which the PyTorch and Triton backends of Kimi Delta Attention must agree."""

# Added to Σx² when q and k are L2-normalized.
L2_EPS = 1e-6
# The chunked algorithms split the decay between two tokens into e^G and e^−G, where G sums the log decay over a run of
# tokens. Both factors fit float32 as long as −G is at most this.
MAX_EXPONENT = 80.0
# The longest such run. K3 bounds each token's log decay below by −5, and 80 / 5 is 16.
DECAY_RUN = 16
