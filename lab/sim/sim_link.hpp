// The Link to ibsim, with what the relay of lab/kernel needs beyond a Link.
#pragma once

#include <memory>
#include <vector>

#include "guest/link.hpp"

namespace madtun {

class SimulatedLink : public Link {
 public:
  // Returns the port's GID table, by index. It queries the SA if `force_refresh` is set or the
  // cached table has expired.
  virtual const std::vector<Gid>& get_gids(bool force_refresh) = 0;
};

// On the node $SIM_HOST of the simulator $IBSIM_SOCKNAME.
std::unique_ptr<SimulatedLink> open_simulated_link();

}  // namespace madtun
