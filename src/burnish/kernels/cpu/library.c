/* The translation unit that library.py compiles. It includes all the kernels. */
#include "layer.h"
#include "tree.h"
