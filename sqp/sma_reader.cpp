#include "sqp/sma_reader.hpp"

#include <stdexcept>

#include "mad/smp.hpp"

namespace madtun {
namespace {

constexpr Milliseconds kSmaTimeout = 5s;

constexpr struct {
  uint16_t attribute;
  SmpData SmaAttributes::* data;
} kSmaGets[] = {{UMAD_SM_ATTR_PORT_INFO, &SmaAttributes::port_info},
                {UMAD_SM_ATTR_NODE_INFO, &SmaAttributes::node_info},
                {UMAD_SM_ATTR_NODE_DESC, &SmaAttributes::node_description}};

}  // namespace

void SmaReader::start_if_changed(const PortName& name, const Port& port) {
  const PortAttributes& attributes = port;
  if (attributes == last_attributes_ && port.sma == last_sma_) return;
  last_attributes_ = attributes;
  last_sma_ = port.sma;
  file_.reset();
  if (port.is_roce() || port.sma == SmaAttributes()) return;  // Empty if unreadable.
  try {
    has_qp0_ = file_.emplace(name).has_qp(kSmiQp);
  } catch (const std::runtime_error&) {
    return abort_queries();
  }
  port_number_ = static_cast<uint8_t>(name.number);
  response_count_ = 0;
  send_next_query();
}

void SmaReader::send_next_query() {
  const uint16_t attribute = kSmaGets[response_count_].attribute;
  Mad get = Mad::make_request(UMAD_CLASS_SUBN_DIRECTED_ROUTE, 1, UMAD_METHOD_GET, attribute);
  auto& smp = get.view<Smp<>>();
  smp.header.tid = Tid(attribute);
  smp.header.attr_mod = attribute == UMAD_SM_ATTR_PORT_INFO ? port_number_ : 0;
  smp.dr_slid = smp.dr_dlid = kPermissiveLid;
  if (!has_qp0_ || !file_->send({.peer = {.lid = kPermissiveLid}}, get, kSmaTimeout))
    abort_queries();
}

void SmaReader::handle_response() {
  WirePacket response;
  try {
    if (!file_->receive(response)) return;
  } catch (const std::runtime_error&) {  // The adapter was removed.
    return abort_queries();
  }
  if (response.timed_out || response.mad.header().get_status_code() != Status::ok)
    return abort_queries();
  partial_.*kSmaGets[response_count_].data = response.mad.view<Smp<>>().data;
  if (++response_count_ < std::size(kSmaGets)) return send_next_query();
  attributes_ = partial_;
  file_.reset();
}

void SmaReader::abort_queries() {
  attributes_.reset();
  file_.reset();
}

Port SmaReader::apply_attributes(Port port) const {
  if (port.sma == SmaAttributes()) return port;
  port.has_qp0 = has_qp0_;
  if (attributes_) port.sma = *attributes_;
  return port;
}

}  // namespace madtun
