#pragma once

#include <cuda_runtime_api.h>

#include "support/experts.h"

namespace sprat::test {

/// A layer's call, with buffers and a stream of its own.
class QueuedCall {
 public:
  QueuedCall(const Moe& layer, const Matrix& x, const Routes& routes)
      : layer_(layer),
        result_(x.dtype, x.rows, x.columns),
        x_(x, device()),
        ids_(routes.ids, device()),
        weights_(routes.weights, device()),
        y_(result_, device()),
        needed_(layer.workspace_bytes(x.rows, routes.top_k())),
        workspace_(allocate(needed_, device())) {
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    EXPECT_EQ(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), cudaSuccess);
  }
  QueuedCall(const QueuedCall&) = delete;
  QueuedCall& operator=(const QueuedCall&) = delete;
  ~QueuedCall() { cudaStreamDestroy(stream_); }

  cudaStream_t stream() const { return stream_; }
  MatrixView input() const { return x_.output(); }

  uint64_t submit() const {
    return layer_.submit(x_.view(), {ids_.view(), weights_.view()}, y_.output(), context());
  }
  void forward() const {
    layer_.forward(x_.view(), {ids_.view(), weights_.view()}, y_.output(), context());
  }

  /// Waits for the stream.
  Matrix result() const {
    EXPECT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
    Matrix y = result_;
    y.bytes = y_.read();
    return y;
  }

 private:
  Device device() const { return layer_.options().device; }
  RunContext context() const {
    return {{static_cast<std::byte*>(workspace_.get()), needed_}, stream_};
  }

  const Moe& layer_;
  Matrix result_;
  DeviceMatrix x_;
  DeviceMatrix ids_;
  DeviceMatrix weights_;
  DeviceMatrix y_;
  size_t needed_;
  std::shared_ptr<void> workspace_;
  cudaStream_t stream_ = nullptr;
};

/// The same as a graph.
class CapturedCall : public QueuedCall {
 public:
  CapturedCall(const Moe& layer, const Matrix& x, const Routes& routes)
      : QueuedCall(layer, x, routes) {
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeGlobal), cudaSuccess);
    forward();
    EXPECT_EQ(cudaStreamEndCapture(stream(), &graph), cudaSuccess);
    EXPECT_EQ(cudaGraphInstantiate(&graph_, graph, 0), cudaSuccess);
    cudaGraphDestroy(graph);
  }
  CapturedCall(const CapturedCall&) = delete;
  CapturedCall& operator=(const CapturedCall&) = delete;
  ~CapturedCall() { cudaGraphExecDestroy(graph_); }

  void launch() const { EXPECT_EQ(cudaGraphLaunch(graph_, stream()), cudaSuccess); }

  Matrix replay() const {
    launch();
    return result();
  }

 private:
  cudaGraphExec_t graph_ = nullptr;
};

}  // namespace sprat::test
