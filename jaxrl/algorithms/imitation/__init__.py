"""Learning from an expert's demonstrations."""
