#include "tools/weight_error.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>

#include "core/text.h"

namespace sprat::tools {
namespace {

double relative(double distance, double norm) {
  return distance <= 0 ? 0 : std::sqrt(distance / norm);
}

/// For a found value a and the original b, the sums that a least-squares factor is made from.
struct Sums {
  explicit Sums(int64_t columns) : aa(columns), ab(columns) {}

  std::vector<double> aa;  ///< Of each column.
  std::vector<double> ab;
  double bb = 0;
  double distance = 0;
};

void add_row(const float* __restrict a, const float* __restrict b, int64_t columns, Sums& sums) {
  double* __restrict aa = sums.aa.data();
  double* __restrict ab = sums.ab.data();
  double bb = 0;
  double distance = 0;
#pragma omp simd reduction(+ : bb, distance)
  for (int64_t k = 0; k < columns; ++k) {
    const double found = a[k];
    const double original = b[k];
    aa[k] += found * found;
    ab[k] += found * original;
    bb += original * original;
    distance += (found - original) * (found - original);
  }
  sums.bb += bb;
  sums.distance += distance;
}

/// The squared distance that is left once the row has its own best factor too.
double rescaled_distance(const float* a, const float* b, const std::vector<double>& factors) {
  double aa = 0;
  double ab = 0;
  double bb = 0;
#pragma omp simd reduction(+ : aa, ab, bb)
  for (size_t k = 0; k < factors.size(); ++k) {
    const double found = a[k] * factors[k];
    const double original = b[k];
    aa += found * found;
    ab += found * original;
    bb += original * original;
  }
  return ab > 0 ? bb - ab * ab / aa : bb;
}

}  // namespace

Comparison weight_error(const AppliedMatrix& found, const AppliedMatrix& original, Pacer& pacer) {
  const int64_t rows = original.rows();
  const int64_t columns = original.columns();
  if (found.rows() != rows || found.columns() != columns) {
    fail("{}: found the shape [{}, {}], but the original has [{}, {}]", found.weight.name(),
         found.rows(), found.columns(), rows, columns);
  }
  std::mutex adding;
  Sums total(columns);
  pacer.for_each_band(rows, kLeastBandRows, original.weight.nbytes(), [&](Range band) {
    const std::vector<float> a = found.read(band);
    const std::vector<float> b = original.read(band);
    Sums sums(columns);
    for (size_t first = 0; first < a.size(); first += columns) {
      add_row(&a[first], &b[first], columns, sums);
    }
    const std::scoped_lock lock(adding);
    std::ranges::transform(total.aa, sums.aa, total.aa.begin(), std::plus{});
    std::ranges::transform(total.ab, sums.ab, total.ab.begin(), std::plus{});
    total.bb += sums.bb;
    total.distance += sums.distance;
  });

  // Smoothing factors are positive, so a wrong sign stays an error.
  std::vector<double> factors(columns);
  std::ranges::transform(total.ab, total.aa, factors.begin(),
                         [](double ab, double aa) { return ab > 0 ? ab / aa : 0; });
  double left = 0;
  pacer.for_each_band(rows, kLeastBandRows, original.weight.nbytes(), [&](Range band) {
    const std::vector<float> a = found.read(band);
    const std::vector<float> b = original.read(band);
    double distance = 0;
    for (size_t first = 0; first < a.size(); first += columns) {
      distance += rescaled_distance(&a[first], &b[first], factors);
    }
    const std::scoped_lock lock(adding);
    left += distance;
  });
  const double error = relative(total.distance, total.bb);
  const double aa = std::reduce(total.aa.begin(), total.aa.end());
  return {{found.weight.name(), to_string(found.weight.scheme()), error,
           std::min(error, relative(left, total.bb))},
          aa == total.bb ? 1 : std::sqrt(aa / total.bb)};
}

}  // namespace sprat::tools
