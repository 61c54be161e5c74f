"""What a loss is: its formula, its parameters, and the rules that all losses share."""
