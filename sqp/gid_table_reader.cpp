#include "sqp/gid_table_reader.hpp"

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <system_error>

#include "kernel/gid_query.h"
#include "mad/rdma_cm.hpp"
#include "os/fd.hpp"
#include "sqp/interface_reader.hpp"

namespace madtun {
namespace {

constexpr size_t kAddressableGids = 256;  // libibumad's GID index is one byte.
constexpr int kMaxDumpAttempts = 8;
constexpr const char* kForeignInterfaceReason =
    "its interface, or one below it, is in another network namespace or is of an unknown kind";
constexpr const char* kModuleHint =
    "; madtund can identify that VLAN only through the module of madtun-cm-dkms";

Gid get_entry_gid(const ibv_gid_entry& entry) { return std::bit_cast<Gid>(entry.gid); }

Be16 clamp_mtu(uint32_t mtu) { return static_cast<uint16_t>(std::min<uint32_t>(mtu, UINT16_MAX)); }

std::vector<ibv_gid_entry> query_gid_table(ibv_context& verbs, int port_number) {
  // The query returns the entries of all the device's ports, and fails if they do not fit.
  std::vector<ibv_gid_entry> entries;
  ssize_t count = -EINVAL;
  for (size_t capacity = 256; count == -EINVAL && capacity <= 16384; capacity *= 4) {
    entries.resize(capacity);
    count = ibv_query_gid_table(&verbs, entries.data(), capacity, 0);
  }
  entries.resize(std::max<ssize_t>(count, 0));
  std::erase_if(entries, [&](const ibv_gid_entry& entry) {
    return static_cast<int>(entry.port_num) != port_number || entry.gid_index >= kAddressableGids;
  });
  return entries;
}

}  // namespace

std::vector<GidEntry> read_infiniband_gids(ibv_context& verbs, int port_number) {
  std::vector<GidEntry> gids;
  for (const ibv_gid_entry& entry : query_gid_table(verbs, port_number)) {
    gids.resize(std::max<size_t>(gids.size(), entry.gid_index + 1));
    gids[entry.gid_index].gid = get_entry_gid(entry);
  }
  return gids;
}

// If every attempt fails, the previous interfaces remain in use. An interface's VLAN cannot change.
void GidTableReader::update_interfaces(uint32_t device_index, int port_number) {
  default_ttl_ = read_default_ttl();
  for (int attempt = 0; attempt < kMaxDumpAttempts; ++attempt) {
    try {
      port_ifindex_ = read_port_ifindex(device_index, port_number);
      interfaces_ = read_interfaces();
      return;
    } catch (const std::system_error&) {  // Usually a concurrent change interrupted the dump.
    }
  }
}

bool GidTableReader::is_local(const ibv_gid_entry& entry,
                              std::span<const ibv_gid_entry> table) const {
  // Two such entries are of different namespaces, and either may be the local one.
  const auto is_identical = [&](const ibv_gid_entry& other) {
    return other.ndev_ifindex == entry.ndev_ifindex && other.gid_type == entry.gid_type &&
           get_entry_gid(other) == get_entry_gid(entry);
  };
  return is_above_port(interfaces_, entry.ndev_ifindex, port_ifindex_) &&
         interfaces_.at(entry.ndev_ifindex).has_gid(get_entry_gid(entry)) &&
         std::ranges::count_if(table, is_identical) == 1;
}

void GidTableReader::update_cma_defaults(const ibv_gid_entry& entry, Guid node_guid) {
  if (cma_defaults_.contains(entry.ndev_ifindex)) return;
  const Gid gid = get_entry_gid(entry);
  const auto is_other_owner = [&](const auto& item) {
    return item.first != entry.ndev_ifindex && item.second.prefix_lengths.contains(gid);
  };
  if (!is_link_local(gid) && std::ranges::any_of(interfaces_, is_other_owner)) return;
  if (const auto defaults = probe_cma(gid, entry.ndev_ifindex, node_guid))
    cma_defaults_[entry.ndev_ifindex] = *defaults;
}

auto GidTableReader::describe_local(const ibv_gid_entry& entry) const
    -> std::expected<EntryInfo, std::string> {
  const auto vlan = find_vlan(interfaces_, entry.ndev_ifindex, port_ifindex_);
  if (!vlan) return std::unexpected(vlan.error());
  const Interface& interface = interfaces_.at(entry.ndev_ifindex);
  const Gid gid = get_entry_gid(entry);
  const auto prefix_length = interface.prefix_lengths.find(gid);
  const auto cma = cma_defaults_.find(entry.ndev_ifindex);
  return EntryInfo{
      vlan->id,
      {.interface_mtu = clamp_mtu(interface.mtu),
       .prefix_length =
           prefix_length != interface.prefix_lengths.end() ? prefix_length->second : uint8_t{64},
       .hop_limit = is_ipv4(gid) ? default_ttl_ : interface.ipv6_hop_limit,
       .service_levels =
           cma != cma_defaults_.end() ? cma->second.service_levels : vlan->service_levels}};
}

// Returns nullopt if the module is not loaded. The device is not kept open, since that would
// prevent unloading it.
auto GidTableReader::query_module(uint32_t device_index, const ibv_gid_entry& entry)
    -> std::optional<std::expected<EntryInfo, std::string>> {
  const Fd control(open("/dev/madtun_cm", O_RDWR | O_CLOEXEC));
  if (!control) return std::nullopt;
  madtun_cm_gid_query query{device_index, entry.port_num, entry.gid_index};
  if (ioctl(control.get(), MADTUN_CM_QUERY_GID, &query) != 0 ||
      std::bit_cast<Gid>(query.gid) != get_entry_gid(entry) ||
      query.ifindex != entry.ndev_ifindex) {
    return std::unexpected("GID table entry " + std::to_string(entry.gid_index) +
                           " changed while it was being read");
  }
  if (query.has_other_vlan != 0) {
    return std::unexpected("its stack of interfaces has a VLAN tag that an adapter does not add; " +
                           std::string("use an 802.1Q interface, or one directly above it"));
  }
  return EntryInfo{Vlan(query.vlan_id),
                   {.interface_mtu = clamp_mtu(query.mtu),
                    .service_levels = std::to_array(query.service_levels)}};
}

void GidTableReader::read(ibv_context& verbs, int port_number, Port& port) {
  const std::vector<ibv_gid_entry> table = query_gid_table(verbs, port_number);
  // After the table, so that the interfaces have each address that is in it.
  update_interfaces(*port.device_index, port_number);
  std::vector<bool> is_local_entry;
  for (const ibv_gid_entry& entry : table) {
    is_local_entry.push_back(is_local(entry, table));
    if (is_local_entry.back()) update_cma_defaults(entry, port.node_guid);
  }
  std::error_code error_code;
  port.is_default_tos_unknown =
      cma_defaults_.empty() && std::filesystem::exists("/sys/module/rdma_cm", error_code);

  for (size_t index = 0; index < table.size(); ++index) {
    const ibv_gid_entry& entry = table[index];
    auto info =
        is_local_entry[index] ? describe_local(entry) : std::unexpected(kForeignInterfaceReason);
    if (!info) {
      const std::string reason = info.error() + (is_local_entry[index] ? "" : kModuleHint);
      info = query_module(*port.device_index, entry).value_or(std::unexpected(reason));
    }
    if (!info) {
      port.unusable_addresses.push_back({get_entry_gid(entry), info.error()});
      continue;
    }
    // default_roce_tos is the same for all of the port's interfaces.
    if (!cma_defaults_.empty()) info->attributes.default_tos = cma_defaults_.begin()->second.tos;
    port.gids.resize(std::max<size_t>(port.gids.size(), entry.gid_index + 1));
    port.address_attributes.resize(port.gids.size());
    port.gids[entry.gid_index] = {get_entry_gid(entry), info->vlan,
                                  entry.gid_type == IBV_GID_TYPE_ROCE_V1};
    port.address_attributes[entry.gid_index] = info->attributes;
    if (!is_local_entry[index]) continue;
    std::pair interface{info->vlan, interfaces_.at(entry.ndev_ifindex).name};
    if (!std::ranges::contains(port.interfaces, interface))
      port.interfaces.push_back(std::move(interface));
  }
}

}  // namespace madtun
