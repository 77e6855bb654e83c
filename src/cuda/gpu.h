#pragma once

namespace sprat::cuda {

/// What planning needs to know of a GPU.
struct Gpu {
  int index = 0;
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int threads_per_multiprocessor = 0;
  int l2_bytes = 0;
  bool uses_wgmma = false;  ///< Hopper, unless `SPRAT_CUDA_KERNELS=portable`.
  double bytes_per_microsecond = 0;

  /// Throws if there is no such GPU, or sprat cannot run on it.
  static Gpu open(int index);
};

}  // namespace sprat::cuda
