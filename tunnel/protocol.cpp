#include "tunnel/protocol.hpp"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdlib>

#include "mad/device_name.hpp"

namespace madtun {
namespace {

struct PortHeader {
  PortAttributes attributes;
  Be16 pkey_count;
  Be16 gid_count;
};

// Follows the P_Key and GID tables, and precedes one PhysicalGidIndex per GID.
struct PhysicalPortHeader {
  Guid node_guid;
  uint8_t number;
};

// Follows the physical GID indexes, and precedes `name_size` bytes of device name.
struct DeviceHeader {
  SmpData node_description;
  uint8_t name_size;
};

// Follows the device name, and precedes `address_count` AddressAttributes.
struct AdapterHeader {
  uint8_t is_removed;
  uint8_t has_device_index;
  Be32 device_index;
  Be16 address_count;
};

// Follows the address attributes, and precedes `pkey_index_count` PhysicalPkeyIndexes and
// `address_count` IP addresses.
struct InfinibandHeader {
  Pkey address_pkey;
  BroadcastGroup broadcast_group;
  Be16 pkey_index_count;
  Be16 address_count;
};

// Follows the IP addresses, and precedes the adapter's name and the rate's text.
struct SysfsHeader {
  uint8_t adapter_name_size;
  uint8_t rate_size;
};

template <WireFormat T>
std::vector<T> read_items(Bytes& payload, size_t count) {
  std::vector<T> items;
  for (; items.size() < count; payload = payload.subspan(sizeof(T))) {
    items.push_back(decode<T>(payload));
  }
  return items;
}

std::string read_text(Bytes& payload, size_t size) {
  return {std::from_range, read_items<uint8_t>(payload, size)};
}

}  // namespace

TransportKind parse_transport_kind(const std::string& name, const std::string& setting) {
  if (name == "shm") return TransportKind::shared_memory;
  if (name == "verbs") return TransportKind::verbs;
  if (name == "stream") return TransportKind::stream;
  throw TunnelError(setting + ": \"" + name + "\" is not valid; expected shm, verbs or stream");
}

TransportKind get_transport_from_environment() {
  const char* const name = std::getenv("MADTUN_TRANSPORT");
  return parse_transport_kind(name != nullptr && *name != 0 ? name : "shm", "MADTUN_TRANSPORT");
}

Hello decode_hello(Bytes payload) {
  if (payload.size() >= sizeof(Hello)) return decode<Hello>(payload);
  Octets<sizeof(Hello)> bytes{};
  std::ranges::copy(decode<Octets<offsetof(Hello, cm_process)>>(payload), bytes.begin());
  if (payload.size() == offsetof(Hello, enable_notices) ||
      payload.size() >= offsetof(Hello, command))
    std::ranges::copy(payload, bytes.begin());
  return std::bit_cast<Hello>(bytes);
}

std::vector<uint8_t> encode_notice(const TunnelNotice& notice) {
  std::vector<uint8_t> payload(sizeof(Tid) + notice.text.size());
  std::ranges::copy(notice.text, std::ranges::copy(to_bytes(notice.tid), payload.begin()).out);
  return payload;
}

TunnelNotice decode_notice(Bytes payload) {
  const Tid tid = read_items<Tid>(payload, 1).front();
  return {tid, {payload.begin(), payload.end()}};
}

std::vector<uint8_t> encode_port(const Port& port) {
  std::vector<uint8_t> payload;
  const auto append = [&](const auto& item) { payload.append_range(to_bytes(item)); };
  append(PortHeader{port, static_cast<uint16_t>(port.pkeys.size()),
                    static_cast<uint16_t>(port.gids.size())});
  for (const Pkey& pkey : port.pkeys) append(pkey);
  for (const GidEntry& gid : port.gids) append(gid);
  // Each optional section is sent if it, or a later section, has data.
  const bool has_sysfs = !port.adapter_name.empty() || !port.rate_text.empty();
  const bool has_infiniband = has_sysfs || (port.physical && !port.physical->pkey_indexes.empty());
  const bool has_adapter =
      has_infiniband || port.is_removed || port.device_index || !port.address_attributes.empty();
  const bool has_device = has_adapter || !port.device_name.empty();
  if (!has_device && !port.physical) return payload;
  const PhysicalPort physical = port.physical.value_or(PhysicalPort());
  append(PhysicalPortHeader{physical.node_guid, physical.number});
  if (physical.node_guid) {
    for (const PhysicalGidIndex& index : physical.gid_indexes) append(index);
  }
  if (!has_device) return payload;
  append(DeviceHeader{port.device_name.empty() ? SmpData() : port.sma.node_description,
                      static_cast<uint8_t>(port.device_name.size())});
  payload.append_range(port.device_name);
  if (!has_adapter) return payload;
  append(AdapterHeader{port.is_removed, port.device_index.has_value(),
                       port.device_index.value_or(0),
                       static_cast<uint16_t>(port.address_attributes.size())});
  for (const AddressAttributes& attributes : port.address_attributes) append(attributes);
  if (!has_infiniband) return payload;
  const IpInterface& interface = port.ip_interface;
  append(InfinibandHeader{interface.pkey, interface.broadcast_group,
                          static_cast<uint16_t>(physical.pkey_indexes.size()),
                          static_cast<uint16_t>(interface.addresses.size())});
  for (const PhysicalPkeyIndex& index : physical.pkey_indexes) append(index);
  for (const Gid& address : interface.addresses) append(address);
  if (!has_sysfs) return payload;
  append(SysfsHeader{static_cast<uint8_t>(port.adapter_name.size()),
                     static_cast<uint8_t>(port.rate_text.size())});
  payload.append_range(port.adapter_name + port.rate_text);
  return payload;
}

Port decode_port(Bytes payload) {
  const PortHeader header = read_items<PortHeader>(payload, 1).front();
  Port port{header.attributes, read_items<Pkey>(payload, header.pkey_count),
            read_items<GidEntry>(payload, header.gid_count)};
  if (payload.size() < sizeof(PhysicalPortHeader)) return port;
  const auto [node_guid, number] = read_items<PhysicalPortHeader>(payload, 1).front();
  // A zero node_guid means that the physical port is not disclosed.
  if (node_guid) {
    port.physical = {node_guid, number, read_items<PhysicalGidIndex>(payload, header.gid_count)};
  }
  if (payload.size() < sizeof(DeviceHeader)) return port;
  const DeviceHeader device = read_items<DeviceHeader>(payload, 1).front();
  port.sma.node_description = device.node_description;
  port.device_name = read_text(payload, device.name_size);
  if (!port.device_name.empty() && !is_device_name(port.device_name)) {
    throw TunnelError("invalid device_name in the port data");
  }
  if (payload.size() < sizeof(AdapterHeader)) return port;
  const AdapterHeader adapter = read_items<AdapterHeader>(payload, 1).front();
  port.is_removed = adapter.is_removed != 0;
  if (adapter.has_device_index != 0) port.device_index = adapter.device_index;
  port.address_attributes = read_items<AddressAttributes>(payload, adapter.address_count);
  if (payload.size() < sizeof(InfinibandHeader)) return port;
  const InfinibandHeader infiniband = read_items<InfinibandHeader>(payload, 1).front();
  auto pkey_indexes = read_items<PhysicalPkeyIndex>(payload, infiniband.pkey_index_count);
  if (port.physical) port.physical->pkey_indexes = std::move(pkey_indexes);
  port.ip_interface = {infiniband.address_pkey, infiniband.broadcast_group,
                       read_items<Gid>(payload, infiniband.address_count)};
  if (payload.size() < sizeof(SysfsHeader)) return port;
  const SysfsHeader sysfs = read_items<SysfsHeader>(payload, 1).front();
  port.adapter_name = read_text(payload, sysfs.adapter_name_size);
  port.rate_text = read_text(payload, sysfs.rate_size);
  return port;
}

}  // namespace madtun
