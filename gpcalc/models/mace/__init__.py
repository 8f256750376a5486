"""MACE (Batatia et al., arXiv 2206.07697).

network.py       the forward pass
checkpoint.py    the reader: from the records of a pickled model to that network
blocks.py        the reader's part for the interaction blocks and their radial networks
product.py       the reader's part for the product basis
e3nn_records.py  the reader's part for e3nn's modules, of which a MACE is made
known.py         the modules and parameters that the reader accounts for
tuning.py        what training changes
"""
