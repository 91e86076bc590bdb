"""What the ranks check and agree on before a call runs."""
