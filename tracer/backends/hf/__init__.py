"""Hugging Face folders and names, tokenizers and image processors. transformers is imported on first use."""
