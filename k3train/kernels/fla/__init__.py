"""KDA and AttnRes by flash-linear-attention, behind the signatures of the PyTorch forms. It needs a GPU."""
