"""GPT-2 and GLM: one architecture, which for blank infilling has a second table of positions."""
