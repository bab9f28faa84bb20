#include "mad/pci_function.hpp"

#include <boost/crc.hpp>

#include <algorithm>
#include <array>
#include <cstdio>

#include "mad/text.hpp"

namespace madtun {
namespace {

// The result must not change between releases, since guests and DHCP servers store the address.
// The first three octets depend only on the adapter, so they identify a derived address.
MacAddress derive_mac(const FunctionState& function, const std::string& vf_name) {
  const auto get_crc = [](const std::string& text) {
    boost::crc_32_type crc;
    crc.process_bytes(text.data(), text.size());
    return crc.checksum();
  };
  const std::string adapter = format_mac(function.physical_mac);
  const uint32_t prefix = get_crc(adapter);
  const uint32_t suffix = (get_crc(adapter + vf_name) << 8) + function.index;
  const auto get_octet = [](uint32_t value, int shift) {
    return static_cast<uint8_t>(value >> shift);
  };
  MacAddress mac{get_octet(prefix, 16), get_octet(prefix, 8), get_octet(prefix, 0),
                 get_octet(suffix, 16), get_octet(suffix, 8), get_octet(suffix, 0)};
  mac[0] = (mac[0] & 0xfc) | 0x02;  // Unicast, and locally administered.
  return mac;
}

}  // namespace

std::string format_mac(const MacAddress& mac) {
  std::array<char, 18> text{};
  std::snprintf(text.data(), text.size(), "%02x:%02x:%02x:%02x:%02x:%02x", mac[0], mac[1], mac[2],
                mac[3], mac[4], mac[5]);
  return text.data();
}

MacAddress select_mac(const FunctionState& function, const FunctionSettings& settings) {
  const MacAddress derived_mac = derive_mac(function, settings.vf_name);
  const bool is_derived =
      std::equal(derived_mac.begin(), derived_mac.begin() + 3, function.mac.begin());
  return is_derived || function.mac == MacAddress() ? derived_mac : function.mac;
}

// sscanf() accepts malformed input, so the parsed fields are formatted again and compared with it.
std::optional<std::string> parse_pci_address(std::string_view text) {
  const std::string normalized =
      (std::ranges::count(text, ':') == 1 ? "0000:" : "") + to_lower_case(text);
  unsigned domain = 0, bus = 0, slot = 0, function = 0;
  if (std::sscanf(normalized.c_str(), "%8x:%2x:%2x.%1x", &domain, &bus, &slot, &function) != 4) {
    return std::nullopt;
  }
  std::array<char, 40> formatted{};
  std::snprintf(formatted.data(), formatted.size(), "%04x:%02x:%02x.%x", domain, bus, slot,
                function);
  if (slot > 0x1f || function > 7 || normalized != formatted.data()) return std::nullopt;
  return normalized;
}

std::optional<FunctionError> find_compatibility_error(const FunctionState& function,
                                                      const FunctionSettings& settings) {
  if (!function.fault.empty()) {
    return FunctionError{function.address + " " + function.fault, function.remedy};
  }
  if (!function.is_ethernet() && (!settings.guid || settings.vlan)) {
    return FunctionError{function.address + " is an InfiniBand function",
                         "set a guid such as 0x0002c903aa000001, and no vlan"};
  }
  return std::nullopt;
}

// While the function is in use, a VM's driver would keep the old GUID or MAC address, and a rebind
// would remove a container's device.
std::optional<FunctionError> find_configuration_error(const FunctionState& function,
                                                      const FunctionSettings& settings) {
  if (auto error = find_compatibility_error(function, settings)) return error;
  if (!function.is_in_use) return std::nullopt;
  const MacAddress mac = select_mac(function, settings);
  const bool has_identity =
      function.is_ethernet() ? function.mac == mac : function.has_guid(settings.guid);
  if (has_identity && !function.has_stale_driver()) return std::nullopt;
  return FunctionError{function.address + " is in use, so it cannot take the " +
                           (function.is_ethernet() ? "MAC address " + format_mac(mac)
                                                   : "GUID " + to_string(settings.guid)),
                       "stop the guest that uses it first"};
}

}  // namespace madtun
