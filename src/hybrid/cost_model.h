#pragma once

// When streaming the CPU's experts through the GPU is faster than computing them where they are.
//
// Its rates are nominal and not measured, so that every process makes the same choice and gets the
// same bits. Near the threshold both ways take about as long, so a rate that is off costs little.

#include <cstdint>
#include <string_view>

namespace sprat::hybrid {

struct StreamCosts {
  /// The GPU is current.
  StreamCosts(int device, std::string_view cpu_path, int threads, int64_t experts,
              double expert_bytes, double expert_weights);

  /// `routes_per_token` counts those that name one of the CPU's experts.
  int64_t least_streamed_tokens(double routes_per_token) const;

 private:
  double experts_;
  double stream_seconds_;
  double read_seconds_;   ///< For the CPU to read every expert.
  double route_seconds_;  ///< For it to multiply one route.
};

}  // namespace sprat::hybrid
