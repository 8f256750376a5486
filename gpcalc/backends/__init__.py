"""Fast forms of the layers in `nn/`, made of generated kernels. `base.py` declares what a back end provides."""
