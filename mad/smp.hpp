// Subnet management packets, and the attributes of a port that madtun reads or virtualises.
#pragma once

#include <infiniband/umad_sm.h>

#include "mad/mad.hpp"
#include "mad/port.hpp"

namespace madtun {

struct NodeInfo {
  static constexpr uint8_t kSwitch = 2;

  uint8_t base_version;
  uint8_t class_version;
  uint8_t node_type;
  uint8_t num_ports;
  Guid system_guid;
  Guid node_guid;
  Guid port_guid;
  Be16 partition_cap;
  Be16 device_id;
  Be32 revision;
  uint8_t local_port_num;
  Octets<3> vendor_id;
};
static_assert(sizeof(NodeInfo) == 40);

struct PortInfo {
  static constexpr uint32_t kIsSm = 1 << 1;

  Be64 mkey;
  Be64 subnet_prefix;
  Lid lid;
  Lid sm_lid;
  Be32 capabilities;
  Octets<4> diagnostics;
  uint8_t local_port_num;
  Octets<2> widths;
  uint8_t link_width_active;
  uint8_t state_info1;
  uint8_t state_info2;
  uint8_t mkey_lmc;
  uint8_t link_speed;
  uint8_t mtu_smsl;
  Octets<13> lanes_and_violations;
  uint8_t guid_cap;
  Octets<11> timeouts_and_errors;
  uint8_t link_speed_ext;
  uint8_t link_speed_ext_enabled;

  uint8_t get_state() const { return state_info1 & 0x0f; }
  uint8_t get_physical_state() const { return state_info2 >> 4; }
  uint8_t get_lmc() const { return mkey_lmc & 0x07; }
  uint8_t get_sm_sl() const { return mtu_smsl & 0x0f; }
  uint8_t get_active_speed() const { return link_speed >> 4; }
};
static_assert(sizeof(PortInfo) == UMAD_LEN_SMP_DATA);

// Overwrites the fields of `info` with the current values from `port`.
inline void update_port_info(PortInfo& info, const PortAttributes& port) {
  info.subnet_prefix = port.subnet_prefix;
  info.lid = port.lid;
  info.sm_lid = port.sm_lid;
  info.capabilities = port.capabilities;
  info.state_info1 = (info.state_info1 & 0xf0) | static_cast<uint8_t>(port.state);
  info.state_info2 = static_cast<uint8_t>(port.physical_state << 4 | (info.state_info2 & 0x0f));
  info.mkey_lmc = (info.mkey_lmc & 0xf8) | port.lmc;
  info.mtu_smsl = (info.mtu_smsl & 0xf0) | port.sm_sl;
}

// These two convert the physical port's attributes to those of `vf`.
inline void virtualise_attribute(NodeInfo& node, const Port& vf) {
  node.system_guid = vf.system_guid;
  node.node_guid = vf.node_guid;
  node.port_guid = vf.guid;
  node.partition_cap = static_cast<uint16_t>(vf.pkeys.size());
}

inline void virtualise_attribute(PortInfo& port, const Port& vf) {
  port.capabilities = port.capabilities & ~PortInfo::kIsSm;
  port.state_info1 &= 0xf0;
  port.state_info1 |= static_cast<uint8_t>(vf.state);
  port.guid_cap = 1;
}

struct SmInfo {
  Guid guid;
  Be64 sm_key;
  Be32 activity;
  uint8_t priority_and_state;
};

inline constexpr size_t kGuidsPerBlock = 8;
inline constexpr size_t kPkeysPerBlock = 32;
using GuidBlock = std::array<Guid, kGuidsPerBlock>;
using PkeyBlock = std::array<Pkey, kPkeysPerBlock>;

template <WireFormat Attribute = Octets<UMAD_LEN_SMP_DATA>>
struct Smp {
  MadHeader header;
  Be64 mkey;
  Lid dr_slid;
  Lid dr_dlid;
  Octets<28> reserved;
  Attribute data;

  uint8_t get_hop_ptr() const { return static_cast<uint8_t>(header.class_specific >> 8); }
  uint8_t get_hop_cnt() const { return static_cast<uint8_t>(header.class_specific); }
};

struct DirectedRouteSmp {
  Smp<> smp;
  Octets<UMAD_SMP_MAX_HOPS> initial_path;  // Entry 0 is not used.
  Octets<UMAD_SMP_MAX_HOPS> return_path;
};
static_assert(sizeof(DirectedRouteSmp) == kMadSize);

}  // namespace madtun
