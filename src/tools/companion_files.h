#pragma once

#include <string>
#include <vector>

#include "checkpoint/folder.h"

namespace sprat::tools {

/// The files that go with a model whatever its weights are: its tokenizer, generation settings,
/// chat templates, code and licence. Throws for one that is damaged, and for a link to a file that
/// is not the model's, since a copy of that could be published unnoticed.
std::vector<std::pair<std::string, checkpoint::File>> companion_files(
    const checkpoint::Folder& folder);

}  // namespace sprat::tools
