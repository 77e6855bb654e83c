#pragma once

#include <cmath>
#include <vector>

/// The L2 distance from the fp64 reference, as a share of its length.
inline double relative_error(const std::vector<float>& found, const std::vector<double>& expected) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    error = std::hypot(error, found[i] - expected[i]);
    norm = std::hypot(norm, expected[i]);
  }
  return error / norm;
}
