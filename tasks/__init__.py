"""What a model is trained on and evaluated with."""
