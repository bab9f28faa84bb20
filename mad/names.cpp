#include "mad/names.hpp"

#include <infiniband/umad_cm.h>
#include <infiniband/umad_sa.h>
#include <infiniband/umad_sm.h>

#include "mad/text.hpp"

namespace madtun {
namespace {

struct Name {
  unsigned value;
  const char* text;
};
using Names = std::span<const Name>;

constexpr Name kClasses[] = {
    {UMAD_CLASS_SUBN_LID_ROUTED, "SMP"},
    {UMAD_CLASS_SUBN_DIRECTED_ROUTE, "SMP"},
    {UMAD_CLASS_SUBN_ADM, "SA"},
    {UMAD_CLASS_PERF_MGMT, "PMA"},
    {UMAD_CLASS_BM, "BM"},
    {UMAD_CLASS_DEVICE_MGMT, "DevMgt"},
    {UMAD_CLASS_CM, "CM"},
    {UMAD_CLASS_SNMP, "SNMP"},
};

constexpr Name kCommonMethods[] = {
    {UMAD_METHOD_GET, "Get"},          {UMAD_METHOD_SET, "Set"},
    {UMAD_METHOD_GET_RESP, "GetResp"}, {UMAD_METHOD_SEND, "Send"},
    {UMAD_METHOD_TRAP, "Trap"},        {UMAD_METHOD_TRAP_REPRESS, "TrapRepress"},
    {UMAD_METHOD_REPORT, "Report"},    {UMAD_METHOD_REPORT_RESP, "ReportResp"},
};

constexpr Name kSaMethods[] = {
    {UMAD_SA_METHOD_GET_TABLE, "GetTable"},
    {UMAD_SA_METHOD_GET_TABLE_RESP, "GetTableResp"},
    {UMAD_SA_METHOD_GET_TRACE_TABLE, "GetTraceTable"},
    {UMAD_SA_METHOD_GET_MULTI, "GetMulti"},
    {UMAD_SA_METHOD_GET_MULTI_RESP, "GetMultiResp"},
    {UMAD_SA_METHOD_DELETE, "Delete"},
    {UMAD_SA_METHOD_DELETE_RESP, "DeleteResp"},
};

constexpr Name kCommonAttributes[] = {
    {UMAD_ATTR_CLASS_PORT_INFO, "ClassPortInfo"},
    {UMAD_ATTR_NOTICE, "Notice"},
    {UMAD_ATTR_INFORM_INFO, "InformInfo"},
};

constexpr Name kSmpAttributes[] = {
    {UMAD_SM_ATTR_NODE_DESC, "NodeDescription"},
    {UMAD_SM_ATTR_NODE_INFO, "NodeInfo"},
    {UMAD_SM_ATTR_SWITCH_INFO, "SwitchInfo"},
    {UMAD_SM_ATTR_GUID_INFO, "GUIDInfo"},
    {UMAD_SM_ATTR_PORT_INFO, "PortInfo"},
    {UMAD_SM_ATTR_PKEY_TABLE, "P_KeyTable"},
    {UMAD_SM_ATTR_SLVL_TABLE, "SLtoVLMappingTable"},
    {UMAD_SM_ATTR_VL_ARB_TABLE, "VLArbitrationTable"},
    {UMAD_SM_ATTR_LINEAR_FT, "LinearForwardingTable"},
    {UMAD_SM_ATTR_RANDOM_FT, "RandomForwardingTable"},
    {UMAD_SM_ATTR_MCAST_FT, "MulticastForwardingTable"},
    {UMAD_SM_ATTR_LINK_SPD_WIDTH_TABLE, "LinkSpeedWidthPairsTable"},
    {UMAD_SM_ATTR_VENDOR_MADS_TABLE, "VendorSpecificMadsTable"},
    {UMAD_SM_ATTR_HIERARCHY_INFO, "HierarchyInfo"},
    {UMAD_SM_ATTR_SM_INFO, "SMInfo"},
    {UMAD_SM_ATTR_VENDOR_DIAG, "VendorDiag"},
    {UMAD_SM_ATTR_LED_INFO, "LedInfo"},
    {UMAD_SM_ATTR_CABLE_INFO, "CableInfo"},
    {UMAD_SM_ATTR_PORT_INFO_EXT, "PortInfoExtended"},
};

constexpr Name kSaAttributes[] = {
    {UMAD_SA_ATTR_NODE_REC, "NodeRecord"},
    {UMAD_SA_ATTR_PORT_INFO_REC, "PortInfoRecord"},
    {UMAD_SA_ATTR_SLVL_REC, "SLtoVLMappingTableRecord"},
    {UMAD_SA_ATTR_SWITCH_INFO_REC, "SwitchInfoRecord"},
    {UMAD_SA_ATTR_LINEAR_FT_REC, "LinearForwardingTableRecord"},
    {UMAD_SA_ATTR_RANDOM_FT_REC, "RandomForwardingTableRecord"},
    {UMAD_SA_ATTR_MCAST_FT_REC, "MulticastForwardingTableRecord"},
    {UMAD_SA_ATTR_SM_INFO_REC, "SMInfoRecord"},
    {UMAD_SA_ATTR_LINK_SPD_WIDTH_TABLE_REC, "LinkSpeedWidthPairsTableRecord"},
    {UMAD_SA_ATTR_LINK_REC, "LinkRecord"},
    {UMAD_SA_ATTR_GUID_INFO_REC, "GUIDInfoRecord"},
    {UMAD_SA_ATTR_SERVICE_REC, "ServiceRecord"},
    {UMAD_SA_ATTR_PKEY_TABLE_REC, "P_KeyTableRecord"},
    {UMAD_SA_ATTR_PATH_REC, "PathRecord"},
    {UMAD_SA_ATTR_VL_ARB_REC, "VLArbitrationTableRecord"},
    {UMAD_SA_ATTR_MCMEMBER_REC, "MCMemberRecord"},
    {UMAD_SA_ATTR_TRACE_REC, "TraceRecord"},
    {UMAD_SA_ATTR_MULTI_PATH_REC, "MultiPathRecord"},
    {UMAD_SA_ATTR_SERVICE_ASSOC_REC, "ServiceAssociationRecord"},
    {UMAD_SA_ATTR_HIERARCHY_INFO_REC, "HierarchyInfoRecord"},
    {UMAD_SA_ATTR_CABLE_INFO_REC, "CableInfoRecord"},
    {UMAD_SA_ATTR_PORT_INFO_EXT_REC, "PortInfoExtendedRecord"},
    {UMAD_SA_ATTR_INFORM_INFO_REC, "InformInfoRecord"},
};

constexpr Name kPmaAttributes[] = {{0x12, "PortCounters"}, {0x1d, "PortCountersExtended"}};

constexpr Name kCmAttributes[] = {
    {UMAD_CM_ATTR_REQ, "REQ"},           {UMAD_CM_ATTR_MRA, "MRA"},
    {UMAD_CM_ATTR_REJ, "REJ"},           {UMAD_CM_ATTR_REP, "REP"},
    {UMAD_CM_ATTR_RTU, "RTU"},           {UMAD_CM_ATTR_DREQ, "DREQ"},
    {UMAD_CM_ATTR_DREP, "DREP"},         {UMAD_CM_ATTR_SIDR_REQ, "SIDR_REQ"},
    {UMAD_CM_ATTR_SIDR_REP, "SIDR_REP"}, {UMAD_CM_ATTR_LAP, "LAP"},
    {UMAD_CM_ATTR_APR, "APR"},           {UMAD_CM_ATTR_SAP, "SAP"},
    {UMAD_CM_ATTR_SPR, "SPR"},
};

constexpr Name kStatuses[] = {
    {UMAD_STATUS_SUCCESS, "success"},
    {UMAD_STATUS_BUSY, "busy"},
    {UMAD_STATUS_REDIRECT, "redirect"},
    {UMAD_STATUS_BAD_VERSION, "bad version"},
    {UMAD_STATUS_METHOD_NOT_SUPPORTED, "method unsupported"},
    {UMAD_STATUS_ATTR_NOT_SUPPORTED, "method and attribute unsupported"},
    {UMAD_STATUS_INVALID_ATTR_VALUE, "bad value"},
    {UMAD_SA_STATUS_NO_RESOURCES << 8, "no resources"},
    {UMAD_SA_STATUS_REQ_INVALID << 8, "request invalid"},
    {UMAD_SA_STATUS_NO_RECORDS << 8, "no records"},
    {UMAD_SA_STATUS_TOO_MANY_RECORDS << 8, "too many records"},
    {UMAD_SA_STATUS_INVALID_GID << 8, "invalid GID"},
    {UMAD_SA_STATUS_INSUF_COMPS << 8, "too few components"},
    {UMAD_SA_STATUS_REQ_DENIED << 8, "denied"},
    {UMAD_SA_STATUS_PRI_SUGGESTED << 8, "priority suggested"},
};

const char* find_name(unsigned value, Names names, Names more_names = {}) {
  for (const Names table : {names, more_names}) {
    for (const Name& name : table) {
      if (name.value == value) return name.text;
    }
  }
  return nullptr;
}

Names get_attribute_names(uint8_t mgmt_class) {
  if (is_smp_class(mgmt_class)) return kSmpAttributes;
  if (mgmt_class == UMAD_CLASS_SUBN_ADM) return kSaAttributes;
  if (mgmt_class == UMAD_CLASS_PERF_MGMT) return kPmaAttributes;
  if (mgmt_class == UMAD_CLASS_CM) return kCmAttributes;
  return {};
}

std::string format_name_or_hex(const char* name, unsigned value, int digits) {
  return name != nullptr ? name : format_hex(value, digits);
}

}  // namespace

const char* find_method_name(uint8_t mgmt_class, uint8_t method) {
  return find_name(method, kCommonMethods,
                   mgmt_class == UMAD_CLASS_SUBN_ADM ? kSaMethods : Names());
}

const char* find_attribute_name(uint8_t mgmt_class, uint16_t attribute) {
  return find_name(attribute, kCommonAttributes, get_attribute_names(mgmt_class));
}

const char* find_status_name(Status status) {
  return find_name(static_cast<unsigned>(status), kStatuses);
}

std::string get_class_name(uint8_t mgmt_class) {
  return format_name_or_hex(find_name(mgmt_class, kClasses), mgmt_class, 2);
}

std::string get_method_name(uint8_t mgmt_class, uint8_t method) {
  return format_name_or_hex(find_method_name(mgmt_class, method), method, 2);
}

std::string get_attribute_name(uint8_t mgmt_class, uint16_t attribute) {
  return format_name_or_hex(find_attribute_name(mgmt_class, attribute), attribute, 4);
}

std::string get_port_space_name(PortSpace space) {
  switch (space) {
    case PortSpace::tcp:
      return "tcp";
    case PortSpace::udp:
      return "udp";
    case PortSpace::ib:
      return "ib";
    case PortSpace::ipoib:
      return "ipoib";
  }
  return format_hex(static_cast<uint16_t>(space), 4);
}

std::string get_status_name(Status status) {
  return format_name_or_hex(find_status_name(status), static_cast<unsigned>(status), 4);
}

std::optional<uint8_t> parse_class(std::string_view text) {
  for (const Name& name : kClasses) {
    if (to_lower_case(name.text) == to_lower_case(text)) return name.value;
  }
  const auto number = parse_number(text);
  if (!number || *number == 0 || *number > 0xff) return std::nullopt;
  return *number;
}

}  // namespace madtun
