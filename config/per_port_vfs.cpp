#include "config/per_port_vfs.hpp"

#include <algorithm>
#include <format>
#include <vector>

#include "config/value.hpp"

namespace madtun {
namespace {

using PortNames = std::vector<std::string>;

// Appends `port`, which the value of `key` names, to `named_ports`.
void add_named_port(const std::string& key, const std::string& port, const PortNames& valid_ports,
                    PortNames& named_ports) {
  if (!std::ranges::contains(valid_ports, port)) {
    throw ConfigError(std::format("{}: invalid port {}; expected one of {}", key, quote_text(port),
                                  join_strings(valid_ports, ", ")));
  }
  if (std::ranges::contains(named_ports, port))
    throw ConfigError(std::format("{}: port {} is given twice", key, port));
  named_ports.push_back(port);
}

PortNames select_ports(const Config& config, const std::string& selection) {
  PortNames all_ports, selected_ports;
  for (const PortConfig& port : config.ports) all_ports.push_back(port.name);
  if (selection == "all") return all_ports;
  PortNames items = split_list(selection);
  if (items.empty()) items.push_back(selection);
  for (const std::string& item : items) add_named_port("port", item, all_ports, selected_ports);
  return selected_ports;
}

// Returns the value of `key` by port name.
std::map<std::string, std::string> split_by_port(const std::string& key, const std::string& text,
                                                 const PortNames& ports) {
  std::map<std::string, std::string> values;
  const std::vector<std::string> items = split_list(text);
  // The value of managed_by is free text.
  if (key == "managed_by" || items.empty() || !items.front().contains('=')) {
    for (const std::string& port : ports) values[port] = text;
    return values;
  }
  PortNames named_ports;
  for (const std::string& item : items) {
    const size_t separator = item.find('=');
    if (separator == std::string::npos) {
      values[named_ports.back()] += "," + item;
    } else {
      add_named_port(key, item.substr(0, separator), ports, named_ports);
      values[named_ports.back()] = item.substr(separator + 1);
    }
  }
  return values;
}

}  // namespace

StoredVfs make_per_port_vfs(const Config& config, const std::string& lease,
                            std::map<std::string, std::string> settings) {
  const auto selection = settings.extract("port");
  const PortNames ports = select_ports(config, selection ? selection.mapped() : "all");
  std::map<std::string, std::map<std::string, std::string>> settings_by_port;
  for (const auto& [key, text] : settings) {
    for (const auto& [port, value] : split_by_port(key, text, ports))
      settings_by_port[port][key] = value;
  }
  StoredVfs vfs;
  for (const std::string& port : ports) {
    // If the port's name is too long, its index replaces it.
    const bool is_too_long = lease.size() + 1 + port.size() > kMaxNameLength;
    settings_by_port[port]["port"] = port;
    vfs.push_back({.name = lease + "-" + (is_too_long ? std::to_string(vfs.size()) : port),
                   .settings = settings_by_port[port],
                   .lease = lease});
  }
  return vfs;
}

}  // namespace madtun
