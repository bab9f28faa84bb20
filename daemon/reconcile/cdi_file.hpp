// Writes the CDI specification that the key `cdi_file` names.
#pragma once

#include <map>

#include "config/config.hpp"

namespace madtun {

using AdapterNames = std::map<std::string, std::string>;  // By VF name.

// Writes the file for the VFs of `config`, and removes `old_path` if that is a different file. It
// may block. VFs work without the file, so an error is only a warning. Returns the warnings, and
// logs them.
std::vector<std::string> update_cdi_file(const Config& config, const AdapterNames& adapters,
                                         const std::string& old_path);

}  // namespace madtun
