#include "guest/rdmacm/interface_list.hpp"

#include <link.h>
#include <net/if.h>

#include <cstring>
#include <set>

#include "guest/rdmacm/ucma/addresses.hpp"
#include "guest/vf_sockets.hpp"
#include "tunnel/guest_end.hpp"

namespace madtun::rdmacm {
namespace {

constexpr Duration kPortReadTimeout = 2s;

// An entry is identified by its pointer to one of these.
constinit sockaddr_in ipv4_host_mask{AF_INET, 0, {INADDR_BROADCAST}};
constinit sockaddr_in6 ipv6_host_mask{AF_INET6, 0, 0, {{.__u6_addr32 = {~0U, ~0U, ~0U, ~0U}}}};

struct VfAddressEntry : ifaddrs {
  sockaddr_in6 address;
  std::string name;
};

sockaddr* get_host_mask(sa_family_t family) {
  return family == AF_INET ? reinterpret_cast<sockaddr*>(&ipv4_host_mask)
                           : reinterpret_cast<sockaddr*>(&ipv6_host_mask);
}

ifaddrs* make_entry(const Gid& address, size_t vf_index) {
  auto* const entry = new VfAddressEntry{{},
                                         SocketAddress::from_gid(address, 0).to_sockaddr(),
                                         "lo:madtun" + std::to_string(vf_index)};
  entry->ifa_name = entry->name.data();
  entry->ifa_flags = IFF_UP;
  entry->ifa_addr = reinterpret_cast<sockaddr*>(&entry->address);
  entry->ifa_netmask = get_host_mask(entry->address.sin6_family);
  return entry;
}

}  // namespace

bool is_librdmacm_loaded() {
  // A prefix also matches the renamed copy in a Python wheel.
  const auto is_librdmacm = [](dl_phdr_info* object, size_t /*size*/, void* /*argument*/) {
    const char* const name = object->dlpi_name;
    return name != nullptr && std::strstr(name, "/librdmacm") != nullptr ? 1 : 0;
  };
  return dl_iterate_phdr(is_librdmacm, nullptr) != 0;
}

std::vector<Port> read_vf_ports() {
  const Time deadline = Clock::now() + kPortReadTimeout;
  std::vector<Port> ports;
  const std::vector<std::string> sockets = list_vf_sockets();
  for (const std::string& socket : sockets) {
    Port& port = ports.emplace_back();
    try {
      GuestEnd end(socket, get_transport_from_environment());
      // Each remaining VF has an equal share of the time.
      const auto remaining_count = static_cast<int>(sockets.size() - ports.size() + 1);
      end.wait_until_ready(Clock::now() + (deadline - Clock::now()) / remaining_count);
      port = end.get_port();
    } catch (const std::runtime_error&) {  // The port stays empty.
    }
  }
  return ports;
}

void append_vf_addresses(ifaddrs*& list, const std::vector<Port>& ports) {
  std::set<Gid> listed_addresses{Gid()};
  ifaddrs** end = &list;
  for (; *end != nullptr; end = &(*end)->ifa_next) {
    const sockaddr* const address = (*end)->ifa_addr;
    if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6))
      continue;
    sockaddr_in6 copy{};
    std::memcpy(&copy, address, get_sockaddr_size(address->sa_family));
    listed_addresses.insert(SocketAddress::from_sockaddr(copy).value_or(SocketAddress()).gid);
  }
  for (size_t index = 0; index < ports.size(); ++index) {
    if (!ports[index].physical) continue;
    for (const GidEntry& entry : list_ip_addresses(ports[index])) {
      if (!listed_addresses.insert(entry.gid).second) continue;
      *end = make_entry(entry.gid, index);
      end = &(*end)->ifa_next;
    }
  }
}

void erase_vf_addresses(ifaddrs*& list) {
  for (ifaddrs** link = &list; *link != nullptr;) {
    const sockaddr* const mask = (*link)->ifa_netmask;
    if (mask == get_host_mask(AF_INET) || mask == get_host_mask(AF_INET6)) {
      delete static_cast<VfAddressEntry*>(std::exchange(*link, (*link)->ifa_next));
    } else {
      link = &(*link)->ifa_next;
    }
  }
}

}  // namespace madtun::rdmacm
