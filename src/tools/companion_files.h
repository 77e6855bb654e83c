#pragma once

#include <string>
#include <vector>

#include "tools/inventory.h"

namespace sprat::tools {

/// Shell patterns for the files that `companion_files` considers, by their path in the model's
/// folder. Loading a model without its code takes only its configs and its tokenizer.
std::vector<std::string> companion_patterns(bool only_for_loading);

/// The files that go with a model whatever its weights are: its tokenizer, generation settings,
/// chat templates, code and licence. Throws for one that is damaged, and if one or config.json
/// links to a file away from the model's own, whose copy could be published unnoticed.
std::vector<std::pair<std::string, checkpoint::File>> companion_files(
    const checkpoint::Folder& folder, const Inventory& model);

}  // namespace sprat::tools
