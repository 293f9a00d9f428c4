"""Linear layers, with their norms, activations and LoRA updates."""
