#include "cuda/device/mma_kernel.cuh"

// Int8 codes decode to every operand type that mma.sync takes.
template std::vector<sprat::cuda::Kernel> sprat::cuda::mma_kernels<3>();
