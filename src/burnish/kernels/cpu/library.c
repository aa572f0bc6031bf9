/* All the kernels, as the one file that library.py builds. */
#include "layer.h"
#include "tree.h"
