#include "sqp/host_groups.hpp"

#include <fstream>
#include <set>

#include "mad/text.hpp"

namespace madtun {

// The last column is the link-layer address: on IPoIB, four bytes of QPN and then the MGID. The
// unit's ProcSubset=pid hides /proc/net, but not this path to it.
std::vector<Gid> read_host_groups() {
  constexpr size_t kQpnSize = 4;
  std::set<Gid> mgids;
  std::ifstream file("/proc/self/net/dev_mcast");
  for (std::string line; std::getline(file, line);) {
    const auto address = parse_hex(std::string_view(line).substr(line.rfind(' ') + 1));
    if (address && address->size() == kQpnSize + sizeof(Gid))
      mgids.insert(*view_as<Gid>(Bytes(*address).subspan(kQpnSize)));
  }
  return {mgids.begin(), mgids.end()};
}

}  // namespace madtun
