// The libibumad calls that find, describe and open devices. Each Device is one port.
#include <infiniband/umad.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "guest/device_names.hpp"
#include "guest/umad/process.hpp"

using namespace madtun;

namespace {

// From rdma-core releases newer than the headers that this is built against.
struct SmiGsiPair {
  char smi_name[UMAD_CA_NAME_LEN];
  uint32_t smi_port;
  char gsi_name[UMAD_CA_NAME_LEN];
  uint32_t gsi_port;
};

template <size_t N>
void copy_text(char (&destination)[N], const std::string& text) {
  std::snprintf(destination, N, "%s", text.c_str());
}

// As in libibumad, the caller may release the result with free().
template <class T>
T* allocate(size_t count = 1, size_t extra_bytes = 0) {
  void* const memory = std::calloc(1, sizeof(T) * std::max<size_t>(count, 1) + extra_bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return static_cast<T*>(memory);
}

struct GuestPort : Adapter {
  Device* device;
  // A VF that has its physical port's name also responds to its default name, unless another has
  // that. Otherwise it is empty.
  std::string alias;
};
using GuestPorts = std::vector<GuestPort>;

// A VF that is unreachable is omitted, and does not change the default names of the others.
GuestPorts list_ports() {
  const std::vector<Device*> devices = list_devices();
  AdapterList adapters(devices.size());
  for (size_t index = 0; index < devices.size(); ++index) {
    try {
      adapters[index] = devices[index]->get_adapter();
    } catch (const std::runtime_error& error) {
      print_once(error.what());
    }
  }
  if (const std::string conflict = assign_device_names(adapters); !conflict.empty()) {
    print_once(conflict);
  }
  GuestPorts ports;
  for (size_t index = 0; index < devices.size(); ++index) {
    if (!adapters[index]) continue;
    const bool has_alias = adapters[index]->has_physical_name;
    ports.push_back({*std::move(adapters[index]), devices[index],
                     has_alias ? make_default_device_name(index) : ""});
  }
  return ports;
}

// As in libibumad, the default is an active port, or else one whose link is up.
const GuestPort& select_default_port(const GuestPorts& ports) {
  constexpr uint8_t kLinkUp = 5;
  return *std::ranges::max_element(ports, {}, [](const GuestPort& candidate) {
    return std::pair(candidate.port.is_active(), candidate.port.physical_state == kLinkUp);
  });
}

// Calls `body` with the ports of the device `name`, of which there is at least one. A null `name`
// selects the device of the default port among those that match `port_number`.
int with_device(const char* name, int port_number, auto body) {
  return call_from_c([&] {
    GuestPorts ports = list_ports();
    const bool is_alias = name != nullptr && !std::ranges::contains(ports, name, &GuestPort::name);
    if (name != nullptr) {
      std::erase_if(ports, [&](const GuestPort& port) {
        return is_alias ? port.alias.empty() || port.alias != name : port.name != name;
      });
    }
    if (ports.empty()) return -ENODEV;
    if (port_number != UMAD_ANY_PORT && !(is_alias && port_number == 1)) {
      std::erase_if(ports, [&](const GuestPort& port) { return port.port_number != port_number; });
    }
    if (ports.empty()) return -EINVAL;
    const std::string device_name = select_default_port(ports).name;
    std::erase_if(ports, [&](const GuestPort& port) { return port.name != device_name; });
    return body(ports);
  });
}

int with_port(const char* name, int port_number, auto body) {
  return with_device(name, port_number,
                     [&](const GuestPorts& ports) { return body(select_default_port(ports)); });
}

// Calls `body` with the first port of each device, up to `max_count`. Returns their count.
int for_each_device(size_t max_count, auto body) {
  return call_from_c([&] {
    std::set<std::string> names;
    for (const GuestPort& port : list_ports()) {
      if (names.size() < max_count && names.insert(port.name).second) body(port, names.size() - 1);
    }
    return static_cast<int>(names.size());
  });
}

int get_highest_port_number(const GuestPorts& ports) {
  return std::ranges::max_element(ports, {}, &GuestPort::port_number)->port_number;
}

umad_port_t make_umad_port(const Adapter& adapter) {
  const Port& port = adapter.port;
  const Gid gid =
      port.is_roce() && !port.gids.empty() ? port.gids.front().gid : port.make_gid(port.guid);
  umad_port_t result{.portnum = adapter.port_number,
                     .base_lid = port.lid.value(),
                     .lmc = port.lmc,
                     .sm_lid = port.sm_lid.value(),
                     .sm_sl = port.sm_sl,
                     .state = static_cast<unsigned>(port.state),
                     .phys_state = port.physical_state,
                     .rate = port.gigabits,
                     .capmask = htobe32(port.capabilities),
                     .gid_prefix = htobe64(gid.prefix.value()),
                     .port_guid = htobe64(gid.guid.value()),
                     .pkeys_size = static_cast<unsigned>(port.pkeys.size()),
                     .pkeys = allocate<uint16_t>(port.pkeys.size())};
  std::ranges::transform(port.pkeys, result.pkeys, &Pkey::value);
  copy_text(result.ca_name, adapter.name);
  copy_text(result.link_layer, port.is_roce() ? "Ethernet" : "InfiniBand");
  return result;
}

SmiGsiPair make_smi_gsi_pair(const Adapter& adapter) {
  const auto port = static_cast<uint32_t>(adapter.port_number);
  SmiGsiPair pair{.smi_port = port, .gsi_port = port};
  copy_text(pair.smi_name, adapter.name);
  copy_text(pair.gsi_name, adapter.name);
  return pair;
}

}  // namespace

MADTUN_EXPORT int umad_init() { return 0; }
MADTUN_EXPORT int umad_done() { return 0; }

MADTUN_EXPORT int umad_get_cas_names(char cas[][UMAD_CA_NAME_LEN], int max) {
  const auto copy_name = [&](const Adapter& adapter, size_t index) {
    copy_text(cas[index], adapter.name);
  };
  return std::max(0, for_each_device(std::max(max, 0), copy_name));
}

MADTUN_EXPORT umad_device_node* umad_get_ca_device_list() {
  umad_device_node* head = nullptr;
  umad_device_node** tail = &head;
  const int result = for_each_device(SIZE_MAX, [&](const Adapter& adapter, size_t /*index*/) {
    auto* const node = allocate<umad_device_node>(1, adapter.name.size() + 1);
    auto* const name = reinterpret_cast<char*>(node + 1);
    adapter.name.copy(name, adapter.name.size());
    node->ca_name = name;
    *std::exchange(tail, &node->next) = node;
  });
  if (result < 0) umad_free_ca_device_list(std::exchange(head, nullptr));
  errno = result == -ENOMEM ? ENOMEM : 0;  // Having no device is not an error.
  return head;
}

MADTUN_EXPORT void umad_free_ca_device_list(umad_device_node* head) {
  while (head != nullptr) std::free(std::exchange(head, head->next));
}

MADTUN_EXPORT int umad_sort_ca_device_list(umad_device_node** head, size_t size) {
  size_t length = 0;
  for (const umad_device_node* node = *head; node != nullptr; node = node->next) ++length;
  if (size >= 2 && size != length) return EINVAL;
  for (umad_device_node* unsorted = std::exchange(*head, nullptr); unsorted != nullptr;) {
    umad_device_node* const node = std::exchange(unsorted, unsorted->next);
    umad_device_node** position = head;
    while (*position != nullptr && std::strcmp((*position)->ca_name, node->ca_name) <= 0) {
      position = &(*position)->next;
    }
    node->next = std::exchange(*position, node);
  }
  return 0;
}

MADTUN_EXPORT int umad_get_port(const char* ca_name, int portnum, umad_port_t* port) {
  return with_port(ca_name, portnum, [&](const Adapter& adapter) {
    *port = make_umad_port(adapter);
    return 0;
  });
}

MADTUN_EXPORT int umad_release_port(umad_port_t* port) {
  if (port == nullptr) return -ENODEV;
  std::free(std::exchange(port->pkeys, nullptr));
  port->pkeys_size = 0;
  return 0;
}

MADTUN_EXPORT int umad_get_ca(const char* ca_name, umad_ca_t* ca) {
  return with_device(ca_name, UMAD_ANY_PORT, [&](const GuestPorts& ports) {
    const Adapter& adapter = ports.front();
    if (get_highest_port_number(ports) >= UMAD_CA_MAX_PORTS) return -EIO;
    *ca = {.node_type = adapter.node_type,
           .numports = get_highest_port_number(ports),
           .node_guid = htobe64(adapter.port.node_guid.value()),
           .system_guid = htobe64(adapter.port.system_guid.value())};
    copy_text(ca->ca_name, adapter.name);
    copy_text(ca->ca_type, adapter.type);
    copy_text(ca->fw_ver, adapter.firmware);
    for (const GuestPort& port : ports) {
      ca->ports[port.port_number] = allocate<umad_port_t>();
      *ca->ports[port.port_number] = make_umad_port(port);
    }
    return 0;
  });
}

MADTUN_EXPORT int umad_release_ca(umad_ca_t* ca) {
  if (ca == nullptr) return -ENODEV;
  for (int number = 0; number <= ca->numports; ++number) {
    umad_release_port(ca->ports[number]);
    std::free(std::exchange(ca->ports[number], nullptr));
  }
  return 0;
}

MADTUN_EXPORT int umad_get_ca_portguids(const char* ca_name, __be64* portguids, int max) {
  return with_device(ca_name, UMAD_ANY_PORT, [&](const GuestPorts& ports) {
    if (portguids == nullptr) return 0;
    const int count = get_highest_port_number(ports) + 1;
    if (max < count) return -ENOMEM;
    std::fill_n(portguids, count, 0);
    for (const GuestPort& port : ports)
      portguids[port.port_number] = htobe64(port.port.guid.value());
    return count;
  });
}

MADTUN_EXPORT int umad_get_issm_path(const char* ca_name, int portnum, char path[], int max) {
  return with_port(ca_name, portnum, [&](const GuestPort& port) {
    const std::string issm = port.device->get_issm_path();
    std::snprintf(path, std::max(max, 0), "%s", issm.c_str());
    return 0;
  });
}

MADTUN_EXPORT int umad_get_smi_gsi_pairs(SmiGsiPair pairs[], size_t max) {
  std::fill_n(pairs, max, SmiGsiPair());
  const auto copy_pair = [&](const Adapter& adapter, size_t index) {
    pairs[index] = make_smi_gsi_pair(adapter);
  };
  return std::max(0, for_each_device(max, copy_pair));
}

MADTUN_EXPORT int umad_get_smi_gsi_pair_by_ca_name(const char* ca_name, uint8_t portnum,
                                                   SmiGsiPair* pair, unsigned /*enforce_smi*/) {
  if (pair == nullptr) return -1;
  *pair = {};
  const int result = with_port(ca_name, portnum, [&](const Adapter& adapter) {
    *pair = make_smi_gsi_pair(adapter);
    return 0;
  });
  return result == -EINVAL ? -(errno = ENODEV) : result;
}

MADTUN_EXPORT int umad_open_port(const char* ca_name, int portnum) {
  return with_port(ca_name, portnum, [](const GuestPort& port) { return open_port(*port.device); });
}

MADTUN_EXPORT int umad_open_smi_port(const char* ca_name, int portnum) {
  return umad_open_port(ca_name, portnum);
}

MADTUN_EXPORT int umad_close_port(int portid) {
  call_device(portid, [&](Device& device) { return device.close(portid); });
  return 0;
}
