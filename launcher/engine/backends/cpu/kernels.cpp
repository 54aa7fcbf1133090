// The library of kernels. It knows nothing of MLX, so it can be compiled for any machine.
//
// A kernel takes a struct of pointers and a struct of 64-bit scalars, in the order in which the
// Python code passes them. The first pointer is its scratch memory, and the last are its outputs.
#include "attention.h"
#include "dense_attention.h"
#include "matmul.h"
#include "recurrent.h"
#include "rowwise.h"
#include "sampler.h"

extern "C" void set_num_threads(int count) { pool.resize(count); }
extern "C" int get_num_threads() { return pool.num_threads(); }
