"""An encoder and a decoder for each number format."""
