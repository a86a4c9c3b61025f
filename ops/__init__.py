"""The arithmetic of linear layers, norms, embeddings, attention, dropout and the loss. See `ops.dispatch`."""
