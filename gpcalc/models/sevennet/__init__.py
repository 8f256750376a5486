"""SevenNet (Park et al., J. Chem. Theory Comput. 20, 4857, 2024). Its forward pass is `GatedNetwork`.

checkpoint.py  the reader: which blocks the network has, and with which irreps
layers.py      the reader's part for single layers, with e3nn's normalisation
weights.py     the checkpoint's tensors by name
options.py     its configuration, with the defaults
known.py       the options that the reader accounts for
tuning.py      what training changes, and the makers' file
"""
