#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/cache_scales.h"
#include "checkpoint/expert_stack.h"
#include "checkpoint/faults.h"
#include "checkpoint/recognition.h"
#include "sprat/checkpoint.h"

namespace sprat::checkpoint {

/// A weight as the config and the tensors' types and shapes describe it. Zero points and act-order
/// are as declared, though the values may turn out not to use them.
struct Outline {
  int64_t rows = 0;
  int64_t columns = 0;
  Scheme scheme;
  int64_t nbytes = 0;
  bool scales_inputs = false;

  friend bool operator==(const Outline&, const Outline&) = default;
};

/// Accounts for every tensor of a checkpoint: each is part of a quantized module, a cache scale, or
/// left to the host.
class Catalog {
 public:
  /// A module whose fault is only noted is left out. Tensors need data only once it is asked for.
  Catalog(Recognition recognition, std::vector<Tensor> tensors, Faults faults = {});
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;

  std::string_view dialect() const { return recognition_.name(); }
  const Model& model() const { return model_; }
  const TensorTable& tensors() const { return model_.tensors; }
  const std::vector<std::string>& modules() const { return modules_; }
  const std::vector<std::string>& host_tensors() const { return host_tensors_; }
  const CacheScales& cache_scales() const { return cache_scales_; }

  /// Whether one of the host's tensors is a scale that describes a rounding which sprat does not
  /// make: beside a floating-point weight, or for a cache that is not FP8.
  bool is_unapplied_scale(const Tensor& tensor) const;
  bool is_quantized(std::string_view name) const;
  Outline outline(std::string_view name) const;
  Weight weight(std::string_view name) const;
  std::vector<float> bias(std::string_view name) const;
  std::optional<KvScales> kv_scales(std::string_view attention) const;

 private:
  enum class Use : uint8_t {
    Unknown,
    Module,
    CacheScale,
    OtherCacheScale,  ///< For a cache that is not FP8; listed for the host.
    Host,
  };

  /// A module, and where it lies if it is a stacked expert.
  struct Location {
    Module module;
    std::optional<ExpertStack> stack{};
    Projection projection = Projection::Down;
  };

  using Outlines = std::vector<std::pair<std::string, Outline>>;

  void add_cache_scales();
  void add_module(std::string_view name, Outlines& found);
  void add_stack(std::string_view name, Outlines& found);
  /// Reads a module to check it and records its tensors' use. Returns nothing unless it is
  /// quantized.
  std::optional<Outline> account_for(Module module);
  /// Keeps the tensors under a damaged module from being reported again, one by one.
  void write_off(std::string_view name);

  Use& use_of(const Tensor& tensor) { return uses_[tensors().index_of(tensor)]; }
  Module module_named(std::string_view name) const;
  Location locate(std::string_view name) const;
  std::optional<Draft> read(Module& module) const;

  Recognition recognition_;
  Model model_;
  std::vector<Use> uses_;  ///< For each tensor.
  CacheScales cache_scales_;
  std::vector<std::string> modules_;
  std::vector<Outline> outlines_;  ///< For each module.
  std::vector<std::string> host_tensors_;
};

}  // namespace sprat::checkpoint
