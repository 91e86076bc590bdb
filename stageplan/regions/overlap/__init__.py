"""Linear layers together with the gather before them, or the reduce-scatter after them, on the model axis.

The positions go in chunks, so that one travels while another is multiplied (arXiv 2406.06858). Unlike the other
regions, these are no operators of the graph. Each is a way to make a conversion, which the ILP prices as such.
"""
