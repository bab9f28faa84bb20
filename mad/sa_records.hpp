// SA records. The constants in each are its attribute and the component bits of its fields.
#pragma once

#include <infiniband/umad_sa_mcm.h>

#include "mad/sa.hpp"
#include "mad/smp.hpp"

namespace madtun {

constexpr uint64_t get_component_bit(size_t bit) { return uint64_t{1} << bit; }

inline Mad make_class_port_info_request() {
  return Mad::make_request(UMAD_CLASS_SUBN_ADM, UMAD_SA_CLASS_VERSION, UMAD_METHOD_GET,
                           UMAD_ATTR_CLASS_PORT_INFO);
}

struct NodeRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_NODE_REC;
  static constexpr uint64_t kLid = get_component_bit(0), kNodeGuid = get_component_bit(7),
                            kPortGuid = get_component_bit(8);

  Lid lid;
  Be16 reserved;
  NodeInfo node;
  Octets<64> description;
};
static_assert(sizeof(NodeRecord) == 108);

struct PortInfoRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_PORT_INFO_REC;
  static constexpr uint64_t kLid = get_component_bit(0);

  Lid lid;
  uint8_t port_number;
  uint8_t options;
  PortInfo port;
};

struct SmInfoRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_SM_INFO_REC;

  Lid lid;
  Be16 reserved;
  SmInfo sm;
};

struct ServiceRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_SERVICE_REC;
  static constexpr uint64_t kId = get_component_bit(0), kGid = get_component_bit(1),
                            kPkey = get_component_bit(2), kLease = get_component_bit(4);
  static constexpr uint64_t kIdentity = kId | kGid | kPkey;
  static constexpr uint64_t kAll = (get_component_bit(37) - 1) & ~get_component_bit(3);

  Be64 id;
  Gid gid;
  Pkey pkey;
  Be16 reserved;
  Be32 service_lease;
  Octets<16> key;
  Octets<64> name;
  Octets<64> data;
};
static_assert(sizeof(ServiceRecord) == 176);

struct GuidInfoRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_GUID_INFO_REC;
  static constexpr uint64_t kLid = get_component_bit(0), kBlock = get_component_bit(1);
  static constexpr uint64_t get_guid_component(size_t entry) {
    return get_component_bit(4 + entry);
  }

  Lid lid;
  uint8_t block;
  Octets<5> reserved;
  GuidBlock guids;
};
static_assert(sizeof(GuidInfoRecord) == 72);

struct PathRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_PATH_REC;
  static constexpr uint64_t kDgid = get_component_bit(2), kSgid = get_component_bit(3),
                            kDlid = get_component_bit(4), kSlid = get_component_bit(5),
                            kPathCount = get_component_bit(12), kPkey = get_component_bit(13);

  Be64 service_id;
  Gid dgid;
  Gid sgid;
  Lid dlid;
  Lid slid;
  Be32 flowlabel_hoplimit;
  uint8_t tclass;
  uint8_t reversible_numpath;
  Pkey pkey;
  Be16 qosclass_sl;
  uint8_t mtu;
  uint8_t rate;
  uint8_t packetlifetime;
  uint8_t preference;
  Octets<6> reserved;

  unsigned get_sl() const { return qosclass_sl & 0xf; }
};
static_assert(sizeof(PathRecord) == 64);

inline bool has_source(const SaMad<PathRecord>& query) {
  return query.has_components(PathRecord::kSgid) || query.has_components(PathRecord::kSlid);
}

inline bool has_destination(const SaMad<PathRecord>& query) {
  return query.has_components(PathRecord::kDgid) || query.has_components(PathRecord::kDlid);
}

inline bool has_multicast_destination(const SaMad<PathRecord>& query) {
  return query.has_components(PathRecord::kDgid) && query.record.dgid.is_multicast();
}

struct PkeyTableRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_PKEY_TABLE_REC;
  static constexpr uint64_t kLid = get_component_bit(0);

  Lid lid;
  Be16 block_num;
  uint8_t port_num;
  Octets<3> reserved;
  PkeyBlock pkeys;
};
static_assert(sizeof(PkeyTableRecord) == 72);

struct LinkRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_LINK_REC;
  static constexpr uint64_t kFromLid = get_component_bit(0);

  Lid from_lid;
  uint8_t from_port;
  uint8_t to_port;
  Lid to_lid;
};

struct McMemberRecord {
  static constexpr uint16_t kAttribute = UMAD_SA_ATTR_MCMEMBER_REC;
  static constexpr uint64_t kMgid = UMAD_SA_MCM_COMP_MASK_MGID,
                            kPortGid = UMAD_SA_MCM_COMP_MASK_PORT_GID,
                            kPkey = UMAD_SA_MCM_COMP_MASK_PKEY;
  static constexpr uint64_t kToJoin = kMgid | kPortGid | UMAD_SA_MCM_COMP_MASK_JOIN_STATE;
  static constexpr uint64_t kToCreate =
      kPkey | UMAD_SA_MCM_COMP_MASK_QKEY | UMAD_SA_MCM_COMP_MASK_TCLASS | UMAD_SA_MCM_COMP_MASK_SL |
      UMAD_SA_MCM_COMP_MASK_FLOW_LABEL | UMAD_SA_MCM_COMP_MASK_MTU_SEL | UMAD_SA_MCM_COMP_MASK_MTU |
      UMAD_SA_MCM_COMP_MASK_RATE_SEL | UMAD_SA_MCM_COMP_MASK_RATE;

  Gid mgid;
  Gid portgid;
  Be32 qkey;
  Lid mlid;
  uint8_t mtu;
  uint8_t tclass;
  Pkey pkey;
  uint8_t rate;
  uint8_t pkt_life;
  Be32 sl_flow_hop;
  uint8_t scope_state;
  Octets<3> proxy_join;

  uint8_t get_join_state() const { return scope_state & 0x0f; }
  void set_join_state(uint8_t state) { scope_state = (scope_state & 0xf0) | (state & 0x0f); }
  void require_exact_mtu_and_rate() {
    for (uint8_t* field : {&mtu, &rate})
      *field = umad_sa_set_rate_mtu_or_life(UMAD_SA_SELECTOR_EXACTLY, *field);
  }
};
static_assert(sizeof(McMemberRecord) == 52);

// Whether the attribute is a record that the SA stores for a port: MCMemberRecord or ServiceRecord.
inline bool is_registration(const MadHeader& header) {
  return header.attr_id == McMemberRecord::kAttribute ||
         header.attr_id == ServiceRecord::kAttribute;
}

// IPoIB puts a group's P_Key in its MGID. Zero for any other group.
constexpr Partition get_ipoib_partition(const Gid& mgid) {
  const uint64_t signature = mgid.prefix.value() >> 32 & 0xffff;
  const bool is_ipoib = mgid.is_multicast() && (signature == 0x401b || signature == 0x601b);
  return is_ipoib ? Pkey(static_cast<uint16_t>(mgid.prefix.value() >> 16)).partition()
                  : Partition();
}

struct InformInfo {
  static constexpr uint16_t kAttribute = UMAD_ATTR_INFORM_INFO;
  static constexpr uint16_t kAny = 0xffff;
  static constexpr uint32_t kAnyProducer = 0xffffff;

  Gid gid;
  Lid first_lid;
  Lid last_lid;
  Be16 reserved;
  uint8_t is_generic;
  uint8_t subscribe;
  Be16 type;
  Be16 trap;  // A device id, in a vendor's notice.
  Be32 qp_and_response_time;
  Be32 reserved_and_producer;

  static InformInfo make_wildcard(uint8_t is_generic, bool subscribe) {
    constexpr uint32_t kOnQp1WithinASecond = 1 << 8 | 18;
    return {{},   kPermissiveLid,      {},          0, is_generic, subscribe, kAny,
            kAny, kOnQp1WithinASecond, kAnyProducer};
  }
  uint32_t get_producer() const { return reserved_and_producer & kAnyProducer; }
};
static_assert(sizeof(InformInfo) == 36);

struct Notice {
  static constexpr uint16_t kAttribute = UMAD_ATTR_NOTICE;

  Be32 type_and_producer;
  Be16 trap;
  Lid issuer_lid;
  Octets<8> count_and_details;
  Gid subject;  // Of traps 64 to 67.
  Octets<32> more_details;
  Gid issuer_gid;

  bool is_generic() const { return type_and_producer >> 31 != 0; }
  uint16_t get_type() const { return type_and_producer >> 24 & 0x7f; }
  uint32_t get_producer() const { return type_and_producer & InformInfo::kAnyProducer; }
};
static_assert(sizeof(Notice) == 80);

}  // namespace madtun
