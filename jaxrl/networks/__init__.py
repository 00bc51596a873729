"""Networks: encoders, dense layers, a core and heads, chosen from the spaces."""
