"""Attention over neighbours and a feed-forward layer, for users' own models. No built-in model uses them.

Attention:
    plain_attention.py  The definition, in plain torch.
    edge_terms.py       What the bias, the envelope and dropout do to each edge.
    attention.py        The public function and layer, which check their input and run the plain or the fused form.
    float8.py           The same on inputs that are stored in float8.

The feed-forward layer:
    feed_forward.py     Two linear maps around an activation, computed for a tile of rows at a time.
"""
