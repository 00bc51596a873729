"""How settings are declared, parsed and merged, and how the user's own code is named."""
