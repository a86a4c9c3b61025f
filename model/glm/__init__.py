"""GPT-2 and GLM. They share one architecture, and GLM adds a second position embedding for blank infilling."""
