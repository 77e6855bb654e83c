#include "hybrid/cost_model.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <fstream>
#include <string>

#include "core/text.h"
#include "cuda/runtime.h"

namespace sprat::hybrid {
namespace {

/// What a PCIe lane delivers of each GT/s, in bytes per second.
constexpr double kLaneBytesPerGigatransfer = 0.1e9;
/// For a link that Linux does not describe: 16 lanes of generation 4.
constexpr double kUsualLanes = 16;
constexpr double kUsualGigatransfers = 16;
/// The launches of a streamed pass, and the products of its last batch.
constexpr double kStreamStartSeconds = 150e-6;
constexpr double kThreadBytesPerSecond = 7e9;

/// Of one thread, in experts with a few dozen tokens each.
double operations_per_second(std::string_view cpu_path) {
  if (cpu_path == "amx") return 300e9;
  if (cpu_path == "avx512") return 150e9;
  return cpu_path == "scalar" ? 10e9 : 60e9;
}

double link_bytes_per_second(int device) {
  std::array<char, 32> bus_id{};
  cuda::check(cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), device), "query the GPU");
  for (char& letter : bus_id) letter = static_cast<char>(std::tolower(letter));
  const auto read = [&](std::string_view name, double otherwise) {
    double value = 0;
    std::ifstream(text("/sys/bus/pci/devices/{}/{}", std::string_view(bus_id.data()), name)) >>
        value;
    return value > 0 ? value : otherwise;
  };
  // An idle link slows down, but keeps its lanes. The slot may be older than the card.
  const double card = read("max_link_speed", kUsualGigatransfers);
  return kLaneBytesPerGigatransfer * std::min(card, read("../max_link_speed", card)) *
         read("current_link_width", kUsualLanes);
}

}  // namespace

StreamCosts::StreamCosts(int device, std::string_view cpu_path, int threads, int64_t experts,
                         double expert_bytes, double expert_weights)
    : experts_(static_cast<double>(experts)),
      stream_seconds_(kStreamStartSeconds +
                      experts_ * expert_bytes / link_bytes_per_second(device)),
      read_seconds_(experts_ * expert_bytes / (threads * kThreadBytesPerSecond)),
      route_seconds_(2 * expert_weights / (threads * operations_per_second(cpu_path))) {}

int64_t StreamCosts::least_streamed_tokens(double routes_per_token) const {
  double routes = stream_seconds_ / route_seconds_;
  // A few threads read more slowly than the link. They read 1 - exp(-routes / experts) of them all.
  if (read_seconds_ > stream_seconds_) {
    routes = std::min(routes, -experts_ * std::log1p(-stream_seconds_ / read_seconds_));
  }
  return static_cast<int64_t>(std::min(std::ceil(routes / routes_per_token), 1e12));
}

}  // namespace sprat::hybrid
