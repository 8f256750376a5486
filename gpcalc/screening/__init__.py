"""Many structures at once: `gpcalc.evaluate` and `gpcalc.relax`. This is the driver's side, which knows ASE.

evaluate.py   the function of that name
relax.py      the function of that name: which structures are under way, and the loop for a large one
stream.py     Stream: reads ahead in the user's structures, and puts results on their copies
copies.py     quick ways to copy atoms and to attach results
"""
