// Decodes SMP and PMA attributes with libibmad, so names and values match smpquery and perfquery.
// The macros of libibmad's header exclude this file from the unity build.
#include <infiniband/mad.h>

#include <algorithm>
#include <sstream>

#include "cli/capture/decode.hpp"
#include "mad/smp.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

struct Dumper {
  uint16_t attribute;
  ib_mad_dump_fn* dump;
};

void dump_sm_info(char* text, int capacity, void* data, int size) {
  mad_dump_fields(text, capacity, data, size, IB_SMINFO_GUID_F, IB_SMINFO_STATE_F + 1);
}

void dump_guid_info(char* text, int capacity, void* data, int size) {
  mad_dump_fields(text, capacity, data, size, IB_GI_GUID0_F, IB_GI_GUID7_F + 1);
}

constexpr Dumper kSmpDumpers[] = {
    {IB_ATTR_NODE_INFO, mad_dump_nodeinfo},
    {IB_ATTR_SWITCH_INFO, mad_dump_switchinfo},
    {IB_ATTR_GUID_INFO, dump_guid_info},
    {IB_ATTR_PORT_INFO, mad_dump_portinfo},
    {IB_ATTR_SLVL_TABLE, mad_dump_sltovl},
    {IB_ATTR_VL_ARBITRATION, mad_dump_vlarbitration},
    {IB_ATTR_SMINFO, dump_sm_info},
    {IB_ATTR_PORT_INFO_EXT, mad_dump_portinfo_ext},
    {IB_ATTR_MLNX_EXT_PORT_INFO, mad_dump_mlnx_ext_port_info},
};

constexpr Dumper kPmaDumpers[] = {
    {UMAD_ATTR_CLASS_PORT_INFO, mad_dump_classportinfo},
    {IB_GSI_PORT_SAMPLES_CONTROL, mad_dump_portsamples_control},
    {IB_GSI_PORT_SAMPLES_RESULT, mad_dump_portsamples_result},
    {IB_GSI_PORT_COUNTERS, mad_dump_perfcounters},
    {IB_GSI_PORT_RCV_ERROR_DETAILS, mad_dump_perfcounters_rcv_err},
    {IB_GSI_PORT_XMIT_DISCARD_DETAILS, mad_dump_perfcounters_xmt_disc},
    {IB_GSI_PORT_PORT_OP_RCV_COUNTERS, mad_dump_perfcounters_port_op_rcv_counters},
    {IB_GSI_PORT_PORT_FLOW_CTL_COUNTERS, mad_dump_perfcounters_port_flow_ctl_counters},
    {IB_GSI_PORT_PORT_VL_OP_PACKETS, mad_dump_perfcounters_port_vl_op_packet},
    {IB_GSI_PORT_PORT_VL_OP_DATA, mad_dump_perfcounters_port_vl_op_data},
    {IB_GSI_PORT_PORT_VL_XMIT_FLOW_CTL_UPDATE_ERRORS,
     mad_dump_perfcounters_port_vl_xmit_flow_ctl_update_errors},
    {IB_GSI_PORT_PORT_VL_XMIT_WAIT_COUNTERS, mad_dump_perfcounters_port_vl_xmit_wait_counters},
    {IB_GSI_PORT_COUNTERS_EXT, mad_dump_perfcounters_ext},
    {IB_GSI_PORT_EXT_SPEEDS_COUNTERS, mad_dump_port_ext_speeds_counters},
    {IB_GSI_SW_PORT_VL_CONGESTION, mad_dump_perfcounters_sw_port_vl_congestion},
    {IB_GSI_PORT_RCV_CON_CTRL, mad_dump_perfcounters_rcv_con_ctrl},
    {IB_GSI_PORT_SL_RCV_FECN, mad_dump_perfcounters_sl_rcv_fecn},
    {IB_GSI_PORT_SL_RCV_BECN, mad_dump_perfcounters_sl_rcv_becn},
    {IB_GSI_PORT_XMIT_CON_CTRL, mad_dump_perfcounters_xmit_con_ctrl},
    {IB_GSI_PORT_VL_XMIT_TIME_CONG, mad_dump_perfcounters_vl_xmit_time_cong},
    {IB_GSI_PORT_XMIT_DATA_SL, mad_dump_perfcounters_xmt_sl},
    {IB_GSI_PORT_RCV_DATA_SL, mad_dump_perfcounters_rcv_sl},
};

struct PmaMad {
  Octets<IB_PC_DATA_OFFS> header;
  Octets<IB_PC_DATA_SZ> data;
};

// A line is "Name:.....value". An indented line names a bit of the preceding mask.
Fields parse_dump(const char* text) {
  Fields fields;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const size_t start = line.find_first_not_of('\t'), colon = line.find(':');
    if (start == std::string::npos) continue;
    if (start != 0 && !fields.empty()) {
      fields.back().value += " " + line.substr(start);
    } else if (colon == std::string::npos) {
      fields.emplace_back("Table", line);
    } else {
      const size_t value = std::min(line.find_first_not_of(". ", colon + 1), line.size());
      fields.emplace_back(line.substr(0, line.find_first_of(" :")), line.substr(value));
    }
  }
  return fields;
}

// `data` is a copy, since libibmad's parameter is not const.
template <size_t kSize>
Fields dump_attribute(std::span<const Dumper> dumpers, uint16_t attribute, Octets<kSize> data) {
  const auto dumper = std::ranges::find(dumpers, attribute, &Dumper::attribute);
  if (dumper == dumpers.end()) return {};
  // libibmad ignores the buffer size for a capability mask. The longest text is a quarter of this
  // size.
  std::array<char, 16384> text{};
  dumper->dump(text.data(), static_cast<int>(text.size()), data.data(), static_cast<int>(kSize));
  return parse_dump(text.data());
}

// libibmad has no fields for NodeDescription and P_KeyTable.
Fields decode_smp_attribute(const Mad& mad) {
  const uint16_t attribute = mad.header().attr_id;
  const auto& data = mad.view<Smp<>>().data;
  if (attribute == IB_ATTR_NODE_DESC) return {{"NodeDescription", to_printable_ascii(data)}};
  if (attribute != IB_ATTR_PKEY_TBL) return dump_attribute(kSmpDumpers, attribute, data);
  std::string pkeys;
  for (const Pkey pkey : mad.view<Smp<PkeyBlock>>().data) {
    if (pkey) pkeys += (pkeys.empty() ? "" : ",") + to_string(pkey);
  }
  return {{"P_Keys", pkeys}};
}

// Returns the path in the syntax of smpquery -D.
std::string format_route(const DirectedRouteSmp& directed) {
  std::string route = "0";
  for (size_t hop = 1; hop <= directed.smp.get_hop_cnt() && hop < UMAD_SMP_MAX_HOPS; ++hop)
    route += "," + std::to_string(directed.initial_path[hop]);
  return route;
}

// A Get and an error response have no attribute data.
bool has_attribute_data(const MadHeader& header) {
  return header.method != UMAD_METHOD_GET && header.get_status_code() == Status::ok;
}

}  // namespace

Fields decode_smp(const Mad& mad) {
  const MadHeader& header = mad.header();
  Fields fields = has_attribute_data(header) ? decode_smp_attribute(mad) : Fields();
  fields.emplace_back("modifier", header.attr_mod);
  if (header.mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE)
    fields.emplace_back("route", format_route(mad.view<DirectedRouteSmp>()));
  return fields;
}

Fields decode_pma(const Mad& mad) {
  Fields fields = dump_attribute(kPmaDumpers, mad.header().attr_id, mad.view<PmaMad>().data);
  if (!has_attribute_data(mad.header()))
    std::erase_if(fields, [](const auto& field) { return field.name != "PortSelect"; });
  return fields;
}

}  // namespace madtun
