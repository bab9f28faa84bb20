#include "guest/device_names.hpp"

namespace madtun {
namespace {

bool can_use_physical_name(const Adapter& adapter) {
  const Port& port = adapter.port;
  return port.physical && is_device_name(port.adapter_name) &&
         (adapter.name == kDefaultDeviceName || adapter.name == port.adapter_name);
}

}  // namespace

std::string assign_device_names(AdapterList& adapters, std::set<std::string> reserved_names) {
  // An entry in sysfs that replaced another VF's adapter would break that VF's verbs programs.
  for (const std::optional<Adapter>& adapter : adapters) {
    if (adapter && adapter->port.physical) reserved_names.insert(adapter->port.adapter_name);
  }
  std::string conflict;
  std::set<std::pair<std::string, int>> physical_ports;
  std::vector<size_t> unnamed_indexes;
  for (size_t index = 0; index < adapters.size(); ++index) {
    if (!adapters[index]) continue;
    Adapter& adapter = *adapters[index];
    const Port& port = adapter.port;
    const bool is_default = adapter.name == kDefaultDeviceName;
    if (can_use_physical_name(adapter) &&
        physical_ports.emplace(port.adapter_name, port.physical->number).second) {
      adapter.name = port.adapter_name;
      adapter.port_number = port.physical->number;
      adapter.has_physical_name = true;
    } else if (is_default || !reserved_names.insert(adapter.name).second) {
      unnamed_indexes.push_back(index);
      if (!is_default && conflict.empty()) {
        conflict = "two devices of one guest have the name " + adapter.name +
                   "; give a VF another device_name";
      }
    }
  }
  for (const size_t index : unnamed_indexes) {
    std::string& name = adapters[index]->name = make_default_device_name(index);
    for (size_t number = adapters.size(); !reserved_names.insert(name).second; ++number) {
      name = make_default_device_name(number);
    }
  }
  return conflict;
}

}  // namespace madtun
