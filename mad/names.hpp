// The specification's names of classes, methods, attributes and statuses.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "mad/mad.hpp"
#include "mad/rdma_cm.hpp"

namespace madtun {

// Null for a value with no name.
const char* find_method_name(uint8_t mgmt_class, uint8_t method);
const char* find_attribute_name(uint8_t mgmt_class, uint16_t attribute);
const char* find_status_name(Status status);

// The name, or else the number in hex. Both SMP classes are "SMP".
std::string get_class_name(uint8_t mgmt_class);
std::string get_method_name(uint8_t mgmt_class, uint8_t method);
std::string get_attribute_name(uint8_t mgmt_class, uint16_t attribute);
std::string get_port_space_name(PortSpace space);
std::string get_status_name(Status status);

// Accepts a case-insensitive class name, or a number.
std::optional<uint8_t> parse_class(std::string_view text);

}  // namespace madtun
