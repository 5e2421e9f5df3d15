"""The flash-linear-attention (fla) backend of KDA and AttnRes, with the signatures of `reference`. It needs a GPU."""
