"""Each op in plain PyTorch. The fused backends are tested against these definitions."""
