#include "mad/mad.hpp"

#include <algorithm>

#include "mad/sa.hpp"

namespace madtun {
namespace {

uint8_t get_response_method(const MadHeader& request) {
  if (request.method == UMAD_METHOD_SET) return UMAD_METHOD_GET_RESP;
  if (request.method == UMAD_METHOD_TRAP) return UMAD_METHOD_TRAP_REPRESS;
  if (is_sa(request) && request.method == UMAD_SA_METHOD_GET_TRACE_TABLE) {
    return UMAD_SA_METHOD_GET_TABLE_RESP;
  }
  return request.method | UMAD_METHOD_RESP_MASK;
}

}  // namespace

Mad Mad::make_request(uint8_t mgmt_class, uint8_t class_version, uint8_t method,
                      uint16_t attribute) {
  Mad mad;
  mad.header() = {.base_version = UMAD_BASE_VERSION,
                  .mgmt_class = mgmt_class,
                  .class_version = class_version,
                  .method = method,
                  .attr_id = attribute};
  return mad;
}

void Mad::assign_slow(Bytes bytes) {
  size_ = bytes.size();
  if (size_ > kMadSize) {
    inline_buffer_ = {};
    heap_buffer_.assign(bytes.begin(), bytes.end());
  } else {
    std::fill(std::copy(bytes.begin(), bytes.end(), inline_buffer_.begin()), inline_buffer_.end(),
              0);
    if (!heap_buffer_.empty()) heap_buffer_ = std::vector<uint8_t>();
  }
  update_data_pointer();
}

void Mad::resize_slow(size_t size) {
  if (size > kMadSize) {
    if (heap_buffer_.empty()) heap_buffer_.assign(inline_buffer_.begin(), inline_buffer_.end());
    heap_buffer_.resize(size);
  } else {
    if (!heap_buffer_.empty()) std::copy_n(heap_buffer_.begin(), size, inline_buffer_.begin());
    heap_buffer_ = std::vector<uint8_t>();
    std::fill(inline_buffer_.begin() + size, inline_buffer_.end(), 0);
  }
  size_ = size;
  update_data_pointer();
}

void Mad::write_rmpp_header() {
  const size_t header_size = get_rmpp_header_size(header().mgmt_class);
  if (size_ < header_size) resize(header_size);
  const size_t data_size = size_ - header_size;
  const size_t segment_capacity = kMadSize - header_size;
  const size_t segment_count =
      std::max<size_t>(1, (data_size + segment_capacity - 1) / segment_capacity);
  auto& rmpp = view<RmppMad>();
  rmpp.rmpp_version = UMAD_RMPP_VERSION;
  rmpp.rmpp_type = RmppMad::kData;
  rmpp.rmpp_rtime_flags =
      RmppMad::kActive | RmppMad::kFirst | (segment_count == 1 ? RmppMad::kLast : 0);
  rmpp.rmpp_status = 0;
  rmpp.seg_num = 1;
  rmpp.paylen_newwin =
      static_cast<uint32_t>(data_size + segment_count * (header_size - sizeof(RmppMad)));
}

void Mad::convert_to_response(Status status) {
  resize(kMadSize);
  MadHeader& head = header();
  const bool directed = head.mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE;
  head.method = get_response_method(head);
  head.status = static_cast<uint16_t>(status) | (directed ? UMAD_SMP_DIRECTION : 0);
  if (get_rmpp_header_size(head.mgmt_class) != 0) view<RmppMad>() = {.header = head};
  if (!is_sa(head)) return;
  view<SaHeader>().sm_key = 0;
  if (is_sa_table(head) && status == Status::ok) {
    resize(sizeof(SaHeader));
    write_rmpp_header();
  }
}

}  // namespace madtun
