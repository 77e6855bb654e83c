// Times and checks the GPU plans that the cost model chooses among, and prints CSV. Use it to see
// what a choice loses, to refit the model, and to let a tile shape earn its place.
//
//     sprat_cuda_plans SCHEMES SHAPES TOKENS [ACTIVATIONS [SLACK]]
//     sprat_cuda_plans int4-g128,fp8 4096x4096,28672x4096 1,16,256 wide 1.5
//
// Only plans estimated at up to SLACK times the best estimate are timed.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <sstream>

#include "core/convert.h"
#include "core/small_floats.h"
#include "cuda/gpu_segment.h"
#include "cuda/upload.h"
#include "sprat/sprat.h"

namespace sprat::cuda {
namespace {

constexpr size_t kRotatedBytes = 300 << 20;  // Several times L2.
constexpr int kCheckedRows = 256;

/// Stands for the host's own kernels, which do not start early or let the next one.
__global__ void foreign_kernel(float* values) { values[threadIdx.x] += 1; }

std::vector<std::string> split(const std::string& list, char separator) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, separator);) items.push_back(item);
  return items;
}

Tensor random_matrix(int64_t rows, int64_t columns) {
  std::vector<uint16_t> values(rows * columns);
  openmp_executor().run(rows, [&](int64_t row) {
    std::mt19937 random(row);
    std::normal_distribution<float> normal;
    std::generate_n(&values[row * columns], columns, [&] { return float_to_bf16(normal(random)); });
  });
  return Tensor::owning(DType::BF16, {rows, columns}, std::move(values));
}

std::shared_ptr<void> device_copy(const void* source, size_t bytes) {
  std::shared_ptr<void> memory = allocate(bytes, Device::cuda());
  check(cudaMemcpy(memory.get(), source, bytes, cudaMemcpyDefault), "copy");
  return memory;
}

/// The median time of one of `calls` calls chained in a graph, in microseconds.
template <class Call>
double time_graph(cudaStream_t stream, int calls, Call call) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capture");
  for (int i = 0; i < calls; ++i) call(i);
  check(cudaStreamEndCapture(stream, &graph), "capture");
  check(cudaGraphInstantiate(&replay, graph, 0), "instantiate");
  std::array<cudaEvent_t, 5> marks{};
  for (cudaEvent_t& mark : marks) cudaEventCreate(&mark);
  for (cudaEvent_t mark : marks) {
    check(cudaGraphLaunch(replay, stream), "replay");
    cudaEventRecord(mark, stream);
  }
  check(cudaStreamSynchronize(stream), "replay");
  std::array<float, marks.size() - 1> milliseconds{};
  for (size_t i = 0; i < milliseconds.size(); ++i) {
    cudaEventElapsedTime(&milliseconds.at(i), marks.at(i), marks.at(i + 1));
  }
  for (cudaEvent_t mark : marks) cudaEventDestroy(mark);
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
  std::ranges::sort(milliseconds);
  return 500.0 * (milliseconds[1] + milliseconds[2]) / calls;
}

/// Copies of one weight, and what is needed to run and check them.
class Sweep {
 public:
  Sweep(const Weight& weight, Activations activations, int most_tokens)
      : weight_(weight), inputs_(random_matrix(most_tokens, weight.columns())) {
    Packer packer({Segment::split({&weight, 1}).front()});
    const PackedShape shape = packer.outline().shape;
    const size_t copies = std::clamp<size_t>(kRotatedBytes / shape.bytes, 4, 128);
    // One allocation, as a model's weights mostly are; many small ones miss the TLB more.
    const std::shared_ptr<void> pool = allocate(copies * shape.stride(), Device::cuda());
    auto* first = static_cast<std::byte*>(pool.get());
    upload(std::array{Upload{&packer, first}}, {});
    for (size_t i = 0; i < copies; ++i) {
      const std::shared_ptr<void> copy(pool, first + i * shape.stride());
      if (i > 0) check(cudaMemcpy(copy.get(), first, shape.bytes, cudaMemcpyDefault), "copy");
      copies_.push_back(std::make_unique<GpuSegment>(
          std::make_unique<Stack>(Gpu::open(0), shape, copy, shape.bytes), activations));
    }
    x_ = device_copy(inputs_.data, inputs_.nbytes());
    y_ = allocate(most_tokens * weight.rows() * sizeof(uint16_t), Device::cuda());
    const size_t workspace_bytes = copies_[0]->workspace_bytes(most_tokens);
    workspace_ = allocate(workspace_bytes, Device::cuda());
    cudaStreamCreate(&stream_);
    context_ = {{static_cast<std::byte*>(workspace_.get()), workspace_bytes}, stream_};
    foreign_microseconds_ = time_graph(stream_, 200, [&](int /*call*/) { run_foreign(); });
  }

  void run(int tokens, double slack) const {
    const GpuSegment& segment = *copies_[0];
    const Planner& planner = segment.planner();
    const Demand demand{tokens, segment.path(tokens, DType::BF16).operand};
    const Plan best = planner.best(demand);
    const std::vector<double> expected = reference::linear(
        weight_.slice({weight_.rows() - checked_rows(), weight_.rows()}, {0, weight_.columns()}),
        {inputs_.data + (tokens - 1) * weight_.columns() * 2, DType::BF16, 1, weight_.columns()},
        segment.activations(tokens));
    planner.for_each_candidate(demand, [&](const Plan& plan) {
      const double estimate = planner.microseconds(demand, plan);
      if (estimate > slack * planner.microseconds(demand, best)) return;
      // Long products do not depend on where their weights are, and would heat the card.
      const double flops = 2.0 * tokens * static_cast<double>(weight_.rows() * weight_.columns());
      const int calls = flops > 5e10 ? 2 : static_cast<int>(std::max<size_t>(copies_.size(), 12));
      cudaMemsetAsync(y_.get(), 0xFF, tokens * weight_.rows() * sizeof(uint16_t), stream_);
      const double chained = time_graph(stream_, calls, [&](int i) { multiply(i, tokens, plan); });
      const double after_foreign = time_graph(stream_, calls, [&](int i) {
        run_foreign();
        multiply(i, tokens, plan);
      });
      std::printf("%s,%ld,%ld,%d,%s,%d,%d,%d,%d,%.2f,%.2f,%.2f,%.1e\n",
                  to_string(weight_.scheme()).c_str(), weight_.rows(), weight_.columns(), tokens,
                  to_string(plan).c_str(), plan.shape.shared_bytes, plan.kernel->loaded.registers(),
                  plan.kernel->clusters.at(plan.shape.cluster_blocks).alone,
                  static_cast<int>(to_string(plan) == to_string(best)), estimate, chained,
                  after_foreign - foreign_microseconds_, error(tokens, expected));
    });
  }

 private:
  int64_t checked_rows() const { return std::min<int64_t>(kCheckedRows, weight_.rows()); }

  void run_foreign() const {
    foreign_kernel<<<1, 256, 0, stream_>>>(static_cast<float*>(workspace_.get()));
  }

  void multiply(int call, int tokens, const Plan& plan) const {
    copies_[call % copies_.size()]->multiply(
        {x_.get(), DType::BF16, tokens, weight_.columns(), Device::cuda()},
        {y_.get(), DType::BF16, tokens, weight_.rows(), Device::cuda()}, context_,
        copies_[0]->path(tokens, DType::BF16), plan);
  }

  /// Relative L2 error of the last token's last outputs.
  double error(int tokens, const std::vector<double>& expected) const {
    std::vector<uint16_t> found(expected.size());
    const uint16_t* end = static_cast<const uint16_t*>(y_.get()) + tokens * weight_.rows();
    check(cudaMemcpy(found.data(), end - found.size(), found.size() * 2, cudaMemcpyDefault),
          "copy");
    double difference = 0;
    double norm = 0;
    for (size_t i = 0; i < found.size(); ++i) {
      difference = std::hypot(difference, bf16_to_float(found[i]) - expected[i]);
      norm = std::hypot(norm, expected[i]);
    }
    return difference / norm;
  }

  Weight weight_;
  Tensor inputs_;
  std::vector<std::unique_ptr<GpuSegment>> copies_;
  std::shared_ptr<void> x_;
  std::shared_ptr<void> y_;
  std::shared_ptr<void> workspace_;
  cudaStream_t stream_ = nullptr;
  RunContext context_;
  double foreign_microseconds_ = 0;
};

void sweep_all(const std::vector<std::string>& arguments) {
  if (arguments.size() < 3) throw Error("usage: SCHEMES SHAPES TOKENS [ACTIVATIONS [SLACK]]");
  std::vector<int> token_counts;
  for (const std::string& count : split(arguments[2], ','))
    token_counts.push_back(std::stoi(count));
  const Activations activations = parse_activations(arguments.size() > 3 ? arguments[3] : "auto");
  const double slack = arguments.size() > 4 ? std::stod(arguments[4]) : 2;
  std::puts(
      "scheme,rows,columns,tokens,plan,shared_bytes,registers,clusters,chosen,estimate_us,chained_"
      "us,"
      "after_foreign_us,error");
  for (const std::string& shape : split(arguments[1], ',')) {
    const std::vector<std::string> extents = split(shape, 'x');
    const Tensor matrix = random_matrix(std::stoi(extents.at(0)), std::stoi(extents.at(1)));
    for (const std::string& scheme : split(arguments[0], ',')) {
      const Sweep sweep(scheme == "bf16" ? Weight::plain(matrix) : quantize(matrix, scheme),
                        activations, std::ranges::max(token_counts));
      for (const int tokens : token_counts) sweep.run(tokens, slack);
    }
  }
}

}  // namespace
}  // namespace sprat::cuda

int main(int argc, char** argv) try {
  sprat::cuda::sweep_all({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
