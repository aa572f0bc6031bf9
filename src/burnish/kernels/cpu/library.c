/* The translation unit that library.py compiles. It is built once for each compute dtype. */
#include "elementwise.h"
#include "layer.h"
#include "projection.h"

#ifndef BFLOAT16 /* These kernels exist only in float32. */
#include "sampling.h"
#include "softmax.h"
#include "tree.h"
#endif
