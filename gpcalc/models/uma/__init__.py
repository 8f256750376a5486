"""UMA and eSEN. Their layers are in `nn/escn/`, and the driver reads their files: see `catalogue/fairchem.py`.

checkpoint.py  the entry: from a file's contents to the model
options.py     the configuration, and what in it is refused
outputs.py     the chosen data set's head, normaliser and element references
layers.py      the layers, from the weights
weights.py     the file's weights by name, with their shapes checked
conditions.py  what the network is told of the whole structure, and the experts' shares
network.py     the model
"""
