"""The driver's side of each kind of request. The file of the same name in `gpcalc.rank.jobs` answers it.

    start.py     start a pool, and have its ranks load the model
    rebuild.py   give each rank its atoms, unless it has them already
    merge.py     give the ranks the merged experts for a structure, unless they have them already
    step.py      compute a structure's energy, forces and stress
    batch.py     do the same for many small structures, each whole on one rank
    relax.py     have the ranks relax such structures for a while
    hessian.py   compute the Hessian, or its products with vectors
    inner.py     have the ranks load a second model for dynamics, unless they have it already
    advance.py   have the ranks make many steps of dynamics
    learn.py     find the gradient of a loss, and write a trained model

A job makes one request for each rank, passes them to `Client.ask`, and puts the replies together. A job that a user
calls does this inside `Engine.run`, which replaces a failed pool and tries again. So the part inside `Engine.run` must
be safe to repeat: it calls the rebuild and merge jobs first, and keeps nothing from an attempt that failed.
"""
