"""Imported last by the server that children are forked from: work that each would repeat."""

import gc

from burnish.model.kernels.cpu import library

if library.can_build():
    library.library()
gc.freeze()  # or a child's first full collection would copy every page of the imports
