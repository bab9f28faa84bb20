#include "cli/described_mad.hpp"

#include <algorithm>

#include "mad/cm.hpp"
#include "mad/names.hpp"
#include "mad/rdma_cm.hpp"
#include "mad/sa_records.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

constexpr uint8_t kPingClass = 0x32;
constexpr size_t kMaxBytes = 16384;

template <class T>
T parse_name_or_number(const char* operand_name, const std::string& text, uint8_t mgmt_class,
                       const char* (*find_name)(uint8_t, T)) {
  std::string names;
  for (unsigned value = 0; value <= UINT8_MAX; ++value) {
    const char* const name = find_name(mgmt_class, static_cast<T>(value));
    if (name == nullptr) continue;
    if (normalize_name(name) == normalize_name(text)) return static_cast<T>(value);
    names += normalize_name(name) + ", ";
  }
  const auto number = parse_number(text);
  if (!number || *number > std::numeric_limits<T>::max())
    throw_invalid_value(operand_name, text, names + "or a number");
  return static_cast<T>(*number);
}

Pkey get_pkey_option(const Invocation& invocation, Pkey fallback = {}) {
  return Pkey(static_cast<uint16_t>(invocation.get_value("pkey", fallback.value())));
}

VirtualPkeyIndex get_pkey_index_option(const Invocation& invocation) {
  return VirtualPkeyIndex(static_cast<uint16_t>(invocation.get_value("pkey-index")));
}

void fill_sa(Mad& mad, const Invocation& invocation, const Sender& sender) {
  const uint8_t method = mad.header().method;
  const bool is_write = is_sa_write(mad.header());
  const auto get_mask_if_set = [&](const char* option, uint64_t bits) {
    return invocation.has_option(option) ? bits : 0;
  };
  const Gid source = invocation.get_value<Gid>("sgid", sender.gid);
  const Pkey pkey = get_pkey_option(invocation);
  switch (mad.header().attr_id) {
    case PathRecord::kAttribute:
      mad = make_sa_request(
          method,
          PathRecord::kSgid | get_mask_if_set("dgid", PathRecord::kDgid) |
              get_mask_if_set("pkey", PathRecord::kPkey),
          PathRecord{.dgid = invocation.get_value<Gid>("dgid"), .sgid = source, .pkey = pkey});
      break;
    case McMemberRecord::kAttribute:
      mad = make_sa_request(method,
                            (is_write ? McMemberRecord::kToJoin : 0) |
                                get_mask_if_set("mgid", McMemberRecord::kMgid) |
                                get_mask_if_set("sgid", McMemberRecord::kPortGid) |
                                get_mask_if_set("pkey", McMemberRecord::kPkey),
                            McMemberRecord{.mgid = invocation.get_value<Gid>("mgid"),
                                           .portgid = source,
                                           .pkey = pkey,
                                           .scope_state = UMAD_SA_MCM_JOIN_STATE_FULL_MEMBER});
      break;
    case ServiceRecord::kAttribute:
      mad = make_sa_request(method, is_write ? ServiceRecord::kIdentity : 0,
                            ServiceRecord{.gid = source, .pkey = pkey});
      break;
    case InformInfo::kAttribute:
      mad = make_sa_request(method, 0, InformInfo::make_wildcard(1, true));
      break;
    default:
      break;
  }
}

// The default source is the VF's first address of the destination's family.
void fill_rdma_cm_header(Mad& mad, const Invocation& invocation, const Sender& sender) {
  const Gid destination = invocation.get_value<Gid>(
      "dst-ip", sender.is_roce ? invocation.get_value<Gid>("dgid") : Gid());
  const auto address = std::ranges::find_if(sender.addresses, [&](const Gid& candidate) {
    return !destination || is_ipv4(candidate) == is_ipv4(destination);
  });
  const Gid source = invocation.get_value<Gid>(
      "src-ip", address != sender.addresses.end() ? *address : sender.gid);
  const bool is_req = mad.header().attr_id == UMAD_CM_ATTR_REQ;
  mad.view<CmReq>().service_id = make_service_id(is_req ? PortSpace::tcp : PortSpace::udp, 1);
  std::ranges::copy(
      to_bytes(RdmaCmHeader::make(source, 1, destination)),
      is_req ? mad.view<CmReq>().private_data.data() : mad.view<CmSidrReq>().private_data.data());
}

void fill_cm(Mad& mad, const Invocation& invocation, const Sender& sender) {
  const size_t index = get_pkey_index_option(invocation).value();
  Pkey pkey = index < sender.pkeys.size() ? sender.pkeys[index] : Pkey();
  if (is_connection_request(mad.header()) &&
      (!sender.addresses.empty() || invocation.has_option("dst-ip") ||
       invocation.has_option("src-ip"))) {
    fill_rdma_cm_header(mad, invocation, sender);
    if (index == 0 && sender.address_pkey) pkey = sender.address_pkey;
  }
  pkey = get_pkey_option(invocation, pkey);
  mad.view<CmIds>().local_comm_id = CommId(1);
  if (mad.header().attr_id == UMAD_CM_ATTR_SIDR_REQ) mad.view<CmSidrReq>().pkey = pkey;
  if (mad.header().attr_id != UMAD_CM_ATTR_REQ) return;
  mad.view<CmReq>().pkey = pkey;
  mad.view<CmReq>().primary = {.local_lid = sender.lid,
                               .local_gid = invocation.get_value<Gid>("sgid", sender.gid),
                               .remote_gid = invocation.get_value<Gid>("dgid")};
}

}  // namespace

std::string normalize_name(std::string_view name) {
  std::string text = to_lower_case(name);
  std::erase_if(text, [](char character) { return character == '_' || character == '-'; });
  if (text.ends_with("record")) text.resize(text.size() - std::string_view("record").size());
  return text;
}

Mad build_mad(const Invocation& invocation, const Sender& sender) {
  std::vector<std::string> operands = invocation.operands;
  const auto mgmt_class =
      normalize_name(operands[0]) == "vendor" ? kPingClass : parse_class(operands[0]);
  if (!mgmt_class)
    throw_invalid_value("class", operands[0], "smp, sa, pma, cm, vendor or a number such as 0x32");
  const bool is_cm = mgmt_class == UMAD_CLASS_CM, is_for_sa = mgmt_class == UMAD_CLASS_SUBN_ADM;
  if (is_cm && operands.size() == 2) operands.insert(operands.begin() + 1, "send");
  if (operands.size() == 2 && !is_for_sa)
    operands.emplace_back(is_smp_class(*mgmt_class) ? "NodeInfo" : "ClassPortInfo");
  if (operands.size() != 3)
    throw UsageError("expected CLASS METHOD ATTRIBUTE, such as sa get path, or cm req");

  const uint8_t version = is_cm ? kCmVersion : is_for_sa ? uint8_t{UMAD_SA_CLASS_VERSION} : 1;
  Mad mad = Mad::make_request(
      *mgmt_class, version,
      parse_name_or_number("method", operands[1], *mgmt_class, find_method_name),
      parse_name_or_number("attribute", operands[2], *mgmt_class, find_attribute_name));
  if (is_for_sa) fill_sa(mad, invocation, sender);
  if (is_cm) fill_cm(mad, invocation, sender);
  if (mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE) {
    mad.view<Smp<>>().dr_slid = mad.view<Smp<>>().dr_dlid = kPermissiveLid;
  }
  return mad;
}

// A file contains raw bytes or hex. This is unambiguous, since a raw MAD begins with the byte 1,
// which is not a hex digit.
Mad read_mad(const Invocation& invocation) {
  constexpr size_t kMaxTextSize = 4 * kMaxBytes;
  const bool is_from_file = invocation.has_option("file");
  const std::string content = is_from_file
                                  ? read_input(invocation.get_text("file"), kMaxTextSize + 1)
                                  : invocation.get_text("hex");
  std::optional<std::vector<uint8_t>> bytes = parse_hex(content);
  if (!bytes && is_from_file) bytes.emplace(content.begin(), content.end());
  if (!bytes || bytes->empty() || bytes->size() > kMaxBytes || content.size() > kMaxTextSize) {
    throw_invalid_value(is_from_file ? "--file" : "--hex",
                        is_from_file ? invocation.get_text("file") : content.substr(0, 32),
                        "a MAD of 1 to " + std::to_string(kMaxBytes) +
                            (is_from_file ? " bytes" : " pairs of hex digits"));
  }
  return Mad(*bytes);
}

GuestAddress make_guest_address(const Invocation& invocation, const Sender& sender,
                                const Mad& mad) {
  const uint8_t mgmt_class = mad.header().mgmt_class;
  const bool is_by_lid = is_sa(mad.header()) || is_smp_class(mgmt_class);
  const Gid gid = is_by_lid ? Gid() : invocation.get_value<Gid>("dgid");
  if (sender.is_roce && !is_by_lid && !gid)
    throw UsageError("on RoCE, --dgid must specify the destination");
  // Without --lid, a MAD for another host is addressed to the SM's port, as a representative remote
  // port.
  const bool is_local =
      is_smp_class(mgmt_class) || (gid ? std::ranges::count(sender.gids_on_port, gid) != 0
                                       : mgmt_class == UMAD_CLASS_PERF_MGMT);
  const Lid default_lid = mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE ? kPermissiveLid
                          : is_local                                   ? sender.lid
                                                                       : sender.sm_lid;
  return {
      .peer = {.lid = Lid(static_cast<uint16_t>(invocation.get_value("lid", default_lid.value()))),
               .qp = get_class_qp(mgmt_class),
               .has_grh = static_cast<bool>(gid),
               .gid = gid},
      .pkey_index = get_pkey_index_option(invocation)};
}

}  // namespace madtun
