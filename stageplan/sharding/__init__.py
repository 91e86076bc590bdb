"""How values and operators divide over the model axis and the data axis."""
