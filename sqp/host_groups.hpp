#pragma once

#include <vector>

#include "mad/ids.hpp"

namespace madtun {

// Returns the sorted MGIDs in the multicast lists of this network namespace's IPoIB interfaces.
std::vector<Gid> read_host_groups();

}  // namespace madtun
