"""Reading and writing the fp32 master weights and optimizer moments of a model in memory."""
