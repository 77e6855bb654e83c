#pragma once

#include <cstddef>
#include <span>

#include "sprat/executor.h"

/// What this machine can do at best, on all of the executor's threads and with the instructions
/// that `kernel_path` names. Each call is one short measurement, and a shared machine's limits
/// drift within seconds: take one beside every timing.
namespace sprat::limits {

/// Bytes per second in reading `memory` once. Its pages must have been written, and it must be far
/// larger than the caches, or have left them.
double cpu_read_bandwidth(std::span<const std::byte> memory,
                          Executor& executor = openmp_executor());

/// Operations per second in 8-bit integer products. A multiply-add counts as two.
double cpu_int8_peak(Executor& executor = openmp_executor());

/// The same in bf16 dot products where the CPU has them, and otherwise in fp32.
double cpu_float_peak(Executor& executor = openmp_executor());

}  // namespace sprat::limits
