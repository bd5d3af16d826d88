"""Weight-only quantization with a width for each layer: applied to a module, or written as a checkpoint."""
