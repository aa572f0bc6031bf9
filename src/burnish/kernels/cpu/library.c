/* The translation unit that library.py compiles. It includes all the kernels. */
#include "elementwise.h"
#include "layer.h"
#include "projection.h"
#include "sampling.h"
#include "softmax.h"
#include "tree.h"
