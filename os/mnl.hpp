// Parsing of netlink attributes. A target that includes this links libmnl.
#pragma once

#include <libmnl/libmnl.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

namespace madtun {

using MnlSocket = std::unique_ptr<mnl_socket, int (*)(mnl_socket*)>;
using Attributes = std::vector<const nlattr*>;

inline int collect_attribute(const nlattr* attribute, void* attributes) {
  static_cast<Attributes*>(attributes)->push_back(attribute);
  return MNL_CB_OK;
}

// `header_size` is the size of the family's header, which precedes the attributes.
inline Attributes parse_attributes(const nlmsghdr* message, unsigned header_size) {
  Attributes attributes;
  mnl_attr_parse(message, header_size, collect_attribute, &attributes);
  return attributes;
}

// Returns no attributes if `nest` is null.
inline Attributes parse_nested(const nlattr* nest) {
  Attributes attributes;
  if (nest != nullptr) mnl_attr_parse_nested(nest, collect_attribute, &attributes);
  return attributes;
}

inline const nlattr* find_attribute(const Attributes& attributes, uint16_t type) {
  const auto it = std::ranges::find(attributes, type, mnl_attr_get_type);
  return it != attributes.end() ? *it : nullptr;
}

// It is copied, since a payload is aligned to only four bytes.
template <class Payload>
std::optional<Payload> find_payload(const Attributes& attributes, uint16_t type) {
  const nlattr* const attribute = find_attribute(attributes, type);
  Payload payload{};
  if (attribute == nullptr || mnl_attr_get_payload_len(attribute) < sizeof payload) {
    return std::nullopt;
  }
  std::memcpy(&payload, mnl_attr_get_payload(attribute), sizeof payload);
  return payload;
}

}  // namespace madtun
