#include "integrations/kubernetes/claim.hpp"

#include <boost/crc.hpp>

#include <algorithm>
#include <regex>
#include <vector>

#include "integrations/kubernetes/devices.hpp"

namespace madtun {
namespace {

// Returns null for an absent field. The API server omits empty fields.
Json get_field(const Json& object, const char* pointer) {
  const Json::json_pointer path(pointer);
  return object.contains(path) ? object.at(path) : Json();
}

void check_uid(const std::string& uid) {
  constexpr size_t kUuidLength = 36;
  if (uid.size() != kUuidLength || uid.find_first_not_of("0123456789abcdef-") != uid.npos) {
    throw std::runtime_error(
        "the claim's UID is not a UUID: expected 36 hexadecimal digits and hyphens");
  }
}

std::vector<Json> get_driver_results(const Json& claim) {
  std::vector<Json> results;
  for (const Json& result : get_field(claim, "/status/allocation/devices/results")) {
    if (result.at("driver") == kDriverName) results.push_back(result);
  }
  return results;
}

// A result names a subrequest as "request/subrequest", and a configuration names either.
bool applies_to(const Json& config, const std::string& request) {
  const Json request_names = get_field(config, "/requests");
  return request_names.empty() ||
         std::any_of(request_names.begin(), request_names.end(), [&](const Json& name) {
           return name == request || name == request.substr(0, request.find('/'));
         });
}

Json get_class_parameters(const Json& claim, const std::string& request) {
  std::vector<Json> matches;
  for (const Json& config : get_field(claim, "/status/allocation/devices/config")) {
    if (get_field(config, "/opaque/driver") != kDriverName) continue;
    if (config.at("source") != "FromClass") {
      throw std::runtime_error("a claim may not configure its VF; only its DeviceClass may");
    }
    if (applies_to(config, request)) matches.push_back(get_field(config, "/opaque/parameters"));
  }
  if (matches.size() != 1) {
    throw std::runtime_error("the DeviceClass has " + std::to_string(matches.size()) +
                             " configurations for madtun; expected one");
  }
  return matches.front();
}

const Json& require_mapping(const Json& value, const std::string& description) {
  if (value.is_object() || value.is_null()) return value;
  throw std::runtime_error("in the DeviceClass, " + description + " is not a mapping");
}

// kubectl has already converted YAML's 0x1000 to a number, and `off` to false.
std::string format_key_value(const std::string& key, const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_unsigned() && (key == "pkeys" || key == "address_pkey"))
    return format_hex(value.get<uint64_t>(), 4);
  if (value.is_boolean() && key == "diagnostics" && !value.get<bool>()) return "off";
  if (!value.is_array()) return value.dump();
  std::string list;
  for (const Json& item : value) list += (list.empty() ? "" : ",") + format_key_value(key, item);
  return list;
}

// Returns a mapping of namespaces to keys, which has at least the entry of `tenant`, if any.
Json get_namespaces(const std::string& tenant, const Json& parameters,
                    const ConfigMapFinder& find_config_map) {
  // The admission policy refuses such a class, but an allocated claim's copy of it is immutable.
  if (!parameters.contains("configMap")) return get_field(parameters, "/namespaces");
  if (parameters.contains("namespaces")) {
    throw std::runtime_error("the DeviceClass has both configMap and namespaces; expected one");
  }
  const std::string name = format_key_value("configMap", parameters.at("configMap"));
  if (!std::regex_match(name, std::regex("[a-z0-9][a-z0-9.-]{0,252}"))) {
    throw std::runtime_error("in the DeviceClass, configMap \"" + name + "\" is not a valid name");
  }
  const Json config_map = find_config_map(name);
  if (config_map.is_null()) {
    throw std::runtime_error("the driver's namespace has no ConfigMap " + name);
  }
  Json namespaces = Json::object();
  if (const Json data = get_field(config_map, "/data"); data.contains(tenant)) {
    namespaces[tenant] =
        Json::parse(data.at(tenant).get<std::string>(), nullptr, /*allow_exceptions=*/false);
    if (!namespaces[tenant].is_object()) {
      throw std::runtime_error("in ConfigMap " + name + ", " + tenant + " is not a JSON object");
    }
  }
  return namespaces;
}

// The service validates the keys when the VF is added.
std::map<std::string, std::string> get_namespace_keys(const std::string& tenant,
                                                      const Json& parameters,
                                                      const ConfigMapFinder& find_config_map) {
  for (const auto& entry : require_mapping(parameters, "parameters").items()) {
    if (entry.key() != "defaults" && entry.key() != "configMap" && entry.key() != "namespaces") {
      throw std::runtime_error("the DeviceClass has the parameter \"" + entry.key() +
                               "\"; expected configMap or defaults");
    }
  }
  const Json defaults = get_field(parameters, "/defaults");
  const Json namespaces = get_namespaces(tenant, parameters, find_config_map);
  if (!require_mapping(namespaces, "namespaces").contains(tenant)) {
    throw std::runtime_error("the DeviceClass does not allow namespace " + tenant);
  }
  std::map<std::string, std::string> keys;
  for (const Json* mapping : {&require_mapping(defaults, "defaults"),
                              &require_mapping(namespaces.at(tenant), "namespace " + tenant)}) {
    for (const auto& entry : mapping->items())
      keys[entry.key()] = format_key_value(entry.key(), entry.value());
  }
  for (const std::string key : {"port", "guid", "owner", "managed_by"}) {
    if (keys.contains(key)) {
      throw std::runtime_error("the DeviceClass sets " + key + ", which only the driver may set");
    }
  }
  return keys;
}

}  // namespace

std::string get_vf_name(const ClaimId& id, size_t index) {
  check_uid(id.uid);
  return "k8s-" + id.uid + (index == 0 ? "" : "-" + std::to_string(index));
}

// The API server chooses the UID, and its last 14 digits are all random. The first byte has `index`
// in its upper six bits, and marks the GUID as locally administered.
Guid derive_guid(const ClaimId& id, size_t index) {
  constexpr size_t kRandomDigits = 14;
  check_uid(id.uid);
  std::string digits = id.uid;
  std::erase(digits, '-');
  return Guid(
      parse_number(format_hex(index << 2 | 0x02, 2) + digits.substr(digits.size() - kRandomDigits))
          .value());
}

bool is_in_use(const Json& claim, const ClaimId& id, const std::string& node) {
  const auto is_on_node = [&](const Json& result) { return result.at("pool") == node; };
  return get_field(claim, "/metadata/uid") == id.uid &&
         !get_field(claim, "/status/reservedFor").empty() &&
         std::ranges::any_of(get_driver_results(claim), is_on_node);
}

std::vector<Allocation> parse_allocations(const Json& claim, const ClaimId& id,
                                          const std::string& node,
                                          const ConfigMapFinder& find_config_map) {
  if (!is_in_use(claim, id, node)) {
    throw std::runtime_error("the claim was deleted, or no longer has a device of node " + node);
  }
  const std::vector<Json> results = get_driver_results(claim);
  if (results.size() > kMaxClaimVfs) {
    throw std::runtime_error("the claim requests " + std::to_string(results.size()) +
                             " VFs; expected at most " + std::to_string(kMaxClaimVfs));
  }
  std::vector<Allocation> allocations;
  for (const Json& result : results) {
    // An adminAccess claim can be allocated a device that is in use, and could take its GUID slot.
    if (get_field(result, "/adminAccess") == true) {
      throw std::runtime_error("a VF cannot be claimed with adminAccess");
    }
    const auto request = result.at("request").get<std::string>();
    const auto sibling = std::ranges::find(allocations, request, &Allocation::request);
    Allocation allocation =
        sibling != allocations.end()
            ? *sibling
            : Allocation{.request = request,
                         .keys = get_namespace_keys(
                             id.namespace_, get_class_parameters(claim, request), find_config_map)};
    allocation.device = result.at("device").get<std::string>();
    if (sibling != allocations.end() && allocation.keys.contains("device_name")) {
      throw std::runtime_error("request " + request +
                               " has several VFs, but its DeviceClass gives each the device_name " +
                               allocation.keys.at("device_name") +
                               "; expected a class that sets none");
    }
    allocations.push_back(std::move(allocation));
  }
  return allocations;
}

std::string ManagedClaim::to_string() const {
  return "kubernetes:" + claim.to_string() + ":" + device + ":" + keys_checksum;
}

ManagedClaim make_managed_claim(const ClaimId& id, const Allocation& allocation, gid_t group) {
  const std::string keys = Json(allocation.keys).dump() + std::to_string(group);
  boost::crc_32_type checksum;
  checksum.process_bytes(keys.data(), keys.size());
  return {id, allocation.device, format_hex(checksum.checksum(), 8)};
}

std::optional<ManagedClaim> parse_managed_claim(const std::string& vf,
                                                const std::string& managed_by) {
  static const std::regex kVfName("k8s-([0-9a-f-]{36})(-[1-9][0-9]?)?");
  static const std::regex kManagedBy(
      "kubernetes:([a-z0-9-]{1,63})/([a-z0-9.-]{1,253}):([a-z0-9-]{0,63}):(0x[0-9a-f]{8})");
  std::smatch name_match;
  std::smatch fields;
  if (!std::regex_match(vf, name_match, kVfName) ||
      !std::regex_match(managed_by, fields, kManagedBy)) {
    return std::nullopt;
  }
  return ManagedClaim{{fields[1], fields[2], name_match[1]}, fields[3], fields[4]};
}

}  // namespace madtun
