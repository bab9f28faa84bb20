// Expands the flags of `madtun run` into one stored VF for each port.
#pragma once

#include <map>
#include <string>

#include "config/config.hpp"

namespace madtun {

// Returns VFs named LEASE-PORT, in the order of their ports. They are not validated.
//
// The setting `port` is a list of [port] tables, or "all", which is the default. Any other value
// applies to every port, unless it has the form PORT=VALUE,...,PORT=VALUE,... A port that such a
// value does not name gets the key's default. Throws a ConfigError for a wrong or repeated port.
StoredVfs make_per_port_vfs(const Config& config, const std::string& lease,
                            std::map<std::string, std::string> settings);

}  // namespace madtun
