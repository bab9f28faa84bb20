#include "tunnel/endpoint.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace madtun {
namespace {

size_t get_queued_bytes(const Mad& mad) { return sizeof(Fragment) + mad.size(); }

}  // namespace

bool Endpoint::post_fragments(Fragment::Header& header, const Mad& mad) {
  do {
    Fragment* const fragment = transport_->post();
    if (fragment == nullptr) return false;
    const size_t size = std::min(mad.size() - header.offset, kMadSize);
    fragment->header = header;
    if (header.offset == 0) {
      fragment->data = mad.view<Octets<kMadSize>>();
    } else {
      fragment->data = {};
      std::memcpy(fragment->data.data(), &mad.bytes()[header.offset], size);
    }
    header.offset = static_cast<uint32_t>(header.offset + size);
  } while (header.offset < mad.size());
  return true;
}

void Endpoint::post(Fragment::Kind kind, const GuestAddress& address, Milliseconds timeout,
                    const Mad& mad) {
  Fragment::Header header{.kind = kind,
                          .message_size = static_cast<uint32_t>(mad.size()),
                          .timeout_ms = static_cast<uint32_t>(timeout.count()),
                          .address = address};
  if (backlog_.empty() && post_fragments(header, mad)) return;
  backlog_.push_back({header, mad});
  backlog_bytes_ += get_queued_bytes(mad);
}

void Endpoint::flush() {
  while (!backlog_.empty() && post_fragments(backlog_.front().header, backlog_.front().mad)) {
    backlog_bytes_ -= get_queued_bytes(backlog_.front().mad);
    backlog_.pop_front();
  }
  transport_->flush();
}

bool Endpoint::reassemble(const Fragment& fragment) {
  const Fragment::Header& header = fragment.header;
  if (header.message_size > max_message_size_) {
    throw TunnelError("message_size ", header.message_size, " exceeds the limit of ",
                      max_message_size_);
  }
  if (header.offset != received_size_ || header.offset > header.message_size) {
    throw TunnelError("fragment offset mismatch: expected ", received_size_, ", received ",
                      header.offset, " with message_size ", header.message_size);
  }
  if (received_size_ != 0 &&
      (header.kind != message_kind_ || header.message_size != message_size_)) {
    throw TunnelError("fragment mismatch: expected kind ", std::to_underlying(message_kind_),
                      " and message_size ", message_size_, ", received ",
                      std::to_underlying(header.kind), " and ", header.message_size);
  }
  const Bytes data =
      Bytes(fragment.data).first(std::min(header.message_size - received_size_, kMadSize));
  if (received_size_ == 0) {
    message_kind_ = header.kind;
    message_size_ = header.message_size;
    incoming_.address = header.address;
    incoming_.timeout = Milliseconds(uint32_t{header.timeout_ms});
    incoming_.mad.assign(data);
  } else {
    incoming_.mad.append(data);
  }
  received_size_ = incoming_.mad.size() < header.message_size ? incoming_.mad.size() : 0;
  return received_size_ == 0;
}

}  // namespace madtun
