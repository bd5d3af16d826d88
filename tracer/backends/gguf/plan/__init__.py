"""A type for each tensor of a GGUF file, written by llama.cpp's own quantizer."""
