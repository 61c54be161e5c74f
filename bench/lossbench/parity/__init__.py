"""Values and gradients against the reference, and implementations against each other."""
