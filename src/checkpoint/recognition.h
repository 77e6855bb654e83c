#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "checkpoint/dialect.h"
#include "checkpoint/folder.h"

namespace sprat::checkpoint {

/// The text of config.json and of the side files that dialects look in.
struct ConfigFiles {
  /// Throws unless the folder has a config.json.
  static ConfigFiles read(const Folder& folder);

  std::string config;
  std::map<std::string, std::string> side_files;
  std::filesystem::path folder{};  ///< For error messages.
};

struct Recognition {
  Json model;                        ///< The language model's part of config.json.
  const Dialect* dialect = nullptr;  ///< Null if nothing is quantized.
  std::unique_ptr<const Reader> reader{};

  std::string_view name() const { return dialect != nullptr ? dialect->name : "none"; }
};

/// Finds the declared dialect. Throws for one that sprat cannot run.
Recognition recognize(const ConfigFiles& files);

/// Where nothing is declared, looks for a dialect that the tensors alone give away.
void recognize_undeclared(const TensorTable& tensors, Recognition& recognition);

}  // namespace sprat::checkpoint
