// Transfers VFs to new owners in two phases, so that neither owner has access to a VF while it has
// the other's P_Keys. Call both functions on the change worker.
#pragma once

#include "config/config.hpp"
#include "daemon/port/port_set.hpp"
#include "daemon/port/sysfs_writer.hpp"
#include "daemon/runtime/worker.hpp"

namespace madtun {

// Call before any policy of `new_config` is applied. For each VF whose owner changes, it detaches
// the processes that the new owner excludes, and restricts the socket and the sysfs files to the
// service's user.
void revoke_previous_owners(const Config& old_config, const Config& new_config, PortSet& ports,
                            Worker& worker, SysfsWriter& sysfs);
// Call once `config` is applied, like set_socket_owners().
void set_sysfs_owners(const Config& config, SysfsWriter& sysfs);

}  // namespace madtun
