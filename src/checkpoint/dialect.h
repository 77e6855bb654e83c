#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/draft.h"
#include "checkpoint/json.h"
#include "checkpoint/module.h"

namespace sprat::checkpoint {

/// What a checkpoint's config files say about its quantization.
struct Declaration {
  Json model;  ///< The language model's part of config.json.
  /// The settings in config.json, then those in side files of the same dialect.
  std::vector<Json> sources;

  /// A setting, from the first source that has it.
  Json operator[](std::string_view key) const;
};

/// Reads the modules of one checkpoint. Its constructor refuses settings that sprat cannot run.
class Reader {
 public:
  virtual ~Reader() = default;

  /// Takes the tensors of a module, all but its bias. Returns nothing for a module that turns out
  /// to be unquantized, whose tensors then go to the host.
  virtual std::optional<Draft> read(Module& module) const = 0;

  /// False if stored cache scales are meant for another type than FP8.
  virtual bool has_fp8_cache() const { return true; }
};

/// A producer's way of storing quantized weights.
struct Dialect {
  std::string_view name;
  /// Whether settings are this dialect's. `method` is their `quant_method` in lower case, or empty.
  bool (*declared_by)(std::string_view method, const Json& settings);
  std::unique_ptr<Reader> (*open)(const Declaration& declaration);
  /// Files beside config.json that may hold the settings.
  std::vector<std::string_view> side_files{};
  /// Suffixes that hold codes, unless they are floating point. `weight` always does.
  std::vector<std::string_view> codes{};
  /// Suffixes that are only ever found in a quantized module.
  std::vector<std::string_view> companions{};
  /// Whether tensors are this dialect's though no config says so. It is then opened on no settings.
  bool (*evident_in)(const TensorTable& tensors) = nullptr;
};

template <class ConcreteReader>
std::unique_ptr<Reader> make_reader(const Declaration& declaration) {
  return std::make_unique<ConcreteReader>(declaration);
}

/// The first that recognizes a checkpoint reads it.
const std::vector<Dialect>& dialects();

// Settings that several dialects have.

/// A width of 2, 3, 4 or 8 bits.
Code parse_bits(const Json& bits);
/// A number of 1 to `kMaxExtent`.
int64_t parse_size(const Json& size);
/// The same, or -1 for a whole row, which becomes 0.
int64_t parse_group_size(const Json& size);
/// [128, 128] or "128x128".
Block parse_block(const Json& block);
/// Throws unless the setting is absent, empty or false.
void refuse_if_set(const Json& setting, std::string_view feature);

}  // namespace sprat::checkpoint
