"""The hub, checkpoints and their configs, and the families of models."""
