"""Transfer learning: a draft of the network is changed step by step, then checked and filled in once."""
