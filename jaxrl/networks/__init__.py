"""Networks: an encoder, dense layers and heads, chosen from the spaces."""
