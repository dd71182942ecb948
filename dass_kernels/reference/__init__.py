"""Each op in plain PyTorch. These are the definitions that the fused backends are tested against."""
