"""UMA and eSEN: fairchem reads the weights and supplies the layers, and gpcalc drives them block by block.

contents.py    the file as inert data, and the check of what it would make fairchem build
checkpoint.py  fairchem's loader builds the layers, and the chosen task's output is picked
network.py     the forward pass, with the exchange of ghosts between fairchem's layers
edges.py       the steps that work on edges, in chunks
experts.py     the mixtures of experts, merged into plain linear layers
"""
