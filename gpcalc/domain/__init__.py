"""How a structure is divided among the ranks, and how each rank finds its neighbours. It is all NumPy.

Dividing the atoms and searching for their neighbours is called a rebuild. The search reaches further than the model's
cutoff, by a margin called the skin, so that one rebuild serves many steps.

Used by the driver and the ranks alike:
    conventions.py  Constants that arrays are laid out by.
    structure.py    The arrays that define a calculation, and the checks of them.
    lattice.py      The cell, in a form that makes skewed and partly open cells no special case.
    region.py       Which periodic images of which atoms lie in a box.
    elements.py     The check that a model knows a structure's elements.
    committee.py    What a committee's members give, and how much they disagree.
    batch.py        Several whole structures in one set of arrays, and their results.
    bonds.py        The close pairs, bonds and molecules of a whole structure.

The driver's half of a rebuild:
    partition.py    Which rank owns which atoms.
    layout.py       The record of that choice, and the test of whether the neighbour lists still hold.
    columns.py      Which columns of a Hessian can share a product.

A rank's half of a rebuild:
    order.py        The order in which the rank keeps its atoms.
    subdomain.py    The rank's atoms, ghosts and edges, found by talking to the other ranks. Its back end searches.
    halo_plan.py    Which rows the rank sends and receives in every later halo exchange.
    batch_lists.py  The same for a batch, which needs no other rank.
"""
