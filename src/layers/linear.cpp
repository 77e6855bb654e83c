#include "sprat/linear.h"

#include <algorithm>

#include "core/call_checks.h"
#include "core/text.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace sprat {

struct Linear::State {
  struct Part {
    Range outputs;
    std::unique_ptr<PackedSegment> packed;
  };

  std::string name;
  int64_t in_features = 0;
  int64_t out_features = 0;
  Device device;
  Activations activations = Activations::Auto;
  std::vector<Part> parts;

  CallChecks checks() const { return {name, device}; }
  /// Parts run one after another, so they share the workspace.
  template <class Need>
  size_t largest(Need need) const {
    size_t bytes = 0;
    for (const Part& part : parts) bytes = std::max(bytes, need(*part.packed));
    return bytes;
  }
};

Linear::Linear(std::span<const Weight> parts, const LinearOptions& options,
               const PackContext& context) {
  if (parts.empty()) fail("a linear layer needs at least one weight");
  auto state = std::make_shared<State>();
  state->name = parts.front().name();
  state->in_features = parts.front().columns();
  state->device = options.device.is_cuda() ? options.device : Device::cpu();
  state->activations = options.activations;
  for (const Weight& part : parts) {
    if (part.columns() != state->in_features) {
      fail("cannot fuse {}, which has {} inputs, with {}, which has {}", state->name,
           state->in_features, part.name(), part.columns());
    }
    state->out_features += part.rows();
  }
  if (!options.bias.empty() && std::ssize(options.bias) != state->out_features) {
    fail("{}: the bias has {} values, needed {}", state->name, options.bias.size(),
         state->out_features);
  }

  int64_t first = 0;
  for (const Segment& segment : Segment::split(parts)) {
    const auto bias =
        options.bias.empty() ? options.bias : options.bias.subspan(first, segment.rows());
    state->parts.push_back(
        {{first, first + segment.rows()},
         options.device.is_cuda()
             ? cuda::pack(segment, bias, options.activations, options.device.index, context)
             : cpu::pack(segment, bias, options.activations, context)});
    first += segment.rows();
  }
  state_ = std::move(state);
}

Linear::Linear(const Weight& weight, const LinearOptions& options, const PackContext& context)
    : Linear(std::span(&weight, 1), options, context) {}

int64_t Linear::in_features() const { return state_->in_features; }
int64_t Linear::out_features() const { return state_->out_features; }
Device Linear::device() const { return state_->device; }
Activations Linear::activations() const { return state_->activations; }

size_t Linear::nbytes() const {
  size_t bytes = 0;
  for (const State::Part& part : state_->parts) bytes += part.packed->nbytes();
  return bytes;
}

size_t Linear::workspace_bytes(int64_t tokens) const {
  if (tokens < 1) return 0;
  return state_->largest([&](const PackedSegment& part) { return part.workspace_bytes(tokens); });
}

size_t Linear::workspace_bytes(const ConstMatrixView& x) const {
  if (x.rows < 1) return 0;
  return state_->largest([&](const PackedSegment& part) { return part.workspace_bytes_for(x); });
}

std::vector<Launch> Linear::launches(int64_t tokens, DType dtype) const {
  state_->checks().batch(tokens, dtype);
  std::vector<Launch> launches;
  if (tokens == 0) return launches;
  launches.reserve(state_->parts.size());
  for (const auto& [outputs, packed] : state_->parts) {
    launches.push_back({outputs, packed->activations(tokens), packed->kernel(tokens, dtype)});
  }
  return launches;
}

void Linear::forward(const ConstMatrixView& x, const MatrixView& y,
                     const RunContext& context) const {
  const State& state = *state_;
  const CallChecks checks = state.checks();
  checks.activations("input", x, state.in_features);
  checks.output(y, x, state.out_features);
  if (x.rows == 0) return;
  checks.workspace(context, workspace_bytes(x));
  for (const auto& [outputs, packed] : state.parts) {
    MatrixView columns = y;
    columns.data = static_cast<std::byte*>(y.data) + outputs.begin * size_of(y.dtype);
    columns.columns = outputs.size();
    packed->multiply(x, columns, context);
  }
}

}  // namespace sprat
