#include "config/keys.hpp"

#include <algorithm>
#include <format>

#include "config/toml_file.hpp"
#include "mad/mad.hpp"
#include "mad/names.hpp"
#include "mad/rdma_cm.hpp"
#include "mad/text.hpp"

namespace madtun {
namespace {

// With these two limits, every pair of an address and a VLAN has a one-byte GID index.
constexpr size_t kMaxGids = 16;
constexpr size_t kMaxVlans = 16;
constexpr size_t kMaxAddresses = 16;

// Applies a format to the field at a chain of member pointers, such as port.policy.own_cm.
template <class Field, class Target, class First, class... Members>
ValueFormat<Target> bind_field(const ValueFormat<Field>& format, First Target::* first,
                               Members... members) {
  return {
      format.value_name, format.expected_form,
      [=](auto& value, Target& target) { format.parse(value, ((target.*first).*....*members)); },
      [=](const Target& target) { return format.print(((target.*first).*....*members)); }};
}

template <class Field>
ValueFormat<VfConfig> bind_policy_field(const ValueFormat<Field>& format,
                                        Field VfPolicy::* member) {
  return bind_field(format, &VfConfig::policy, member);
}

Json to_json_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

ValueFormat<std::string> make_text_format(const char* expected_form) {
  return {"NAME", expected_form, [](auto& value, auto& field) { field = parse_string(value); },
          to_json_or_null};
}

void parse_path(const Value& value, std::string& path) {
  path = parse_string(value);
  if (path.starts_with('~') || path.starts_with('$')) throw InvalidValue{value, "is not expanded"};
}

ValueFormat<std::string> make_path_format(const char* expected_form) {
  return {"", expected_form, parse_path, to_json_or_null};
}

ValueFormat<bool> make_boolean_format() {
  return {"BOOLEAN", "true or false",
          [](auto& value, bool& field) { field = parse_boolean(value); },
          [](bool is_enabled) { return is_enabled; }};
}

ValueFormat<bool> make_mode_format(const char* false_keyword, const char* true_keyword) {
  return {
      "MODE", std::format(R"("{}" or "{}")", false_keyword, true_keyword),
      [=](auto& value, bool& field) { field = parse_boolean(value, true_keyword, false_keyword); },
      [=](bool is_enabled) { return is_enabled ? true_keyword : false_keyword; }};
}

// Number is an integer type, or a duration type that is counted in its own unit.
template <class Number = uint32_t>
ValueFormat<Number> make_number_format(uint32_t minimum, uint32_t maximum,
                                       const char* unit = "a number") {
  return {
      "N", std::format("{} from {} to {}", unit, minimum, maximum),
      [=](auto& value, Number& field) { field = Number(parse_integer(value, minimum, maximum)); },
      [](Number count) { return count / Number(1); }};
}

// `prefix` is prepended to the value before the lookup, so ":" selects a group.
ValueFormat<Owner> make_owner_format(const std::string& prefix, const char* expected_form) {
  return {"OWNER", expected_form,
          [=](auto& value, Owner& field) { field = parse_owner(value, prefix); },
          [=](const Owner& field) {
            return field.text.empty() ? Json() : Json(field.text.substr(prefix.size()));
          }};
}

// Checks only the type. config.cpp parses the nested tables with their own keys.
ValueFormat<Config> make_tables_format(const char* expected_form) {
  const auto check = [](const Value& value, Config& /*config*/) {
    if (value.kind != Value::Kind::table) throw InvalidValue{value};
  };
  return {"", expected_form, check, [](const Config& /*config*/) { return Json(); }};
}

void parse_path_cache(const Value& value, PortConfig& port) {
  const bool is_off = is_keyword(value, "off") || is_keyword(value, "false");
  port.policy.path_cache = std::chrono::seconds(is_off ? 0 : parse_integer(value, 0, 3600));
}

void parse_rate(const Value& value, VfConfig& vf) {
  const bool is_unlimited = is_keyword(value, "unlimited");
  vf.policy.rate = is_unlimited ? VfPolicy::kUnlimited : parse_integer(value, 1, 10'000'000);
}

Json print_rate(const VfConfig& vf) {
  return vf.policy.rate == VfPolicy::kUnlimited ? "unlimited" : Json(vf.policy.rate);
}

bool is_decimal(std::string_view token) {
  return token.find_first_not_of("0123456789") == token.npos;
}

constexpr std::pair<GuidMode, const char*> kGuidKeywords[] = {
    {GuidMode::generated, "auto"}, {GuidMode::assigned, "sm"}, {GuidMode::shared, "shared"}};

void parse_vf_guid(const Value& value, VfConfig& vf) {
  vf.policy.guid_mode = GuidMode::configured;
  for (const auto& [guid_mode, keyword] : kGuidKeywords) {
    if (is_keyword(value, keyword)) vf.policy.guid_mode = guid_mode;
  }
  if (vf.policy.guid_mode != GuidMode::configured) return;
  // Without 0x, TOML parses hex that has no letter as a decimal number, which is a different GUID.
  if (value.kind == Value::Kind::bare && is_decimal(value.text)) {
    throw InvalidValue{value, value.text == "0" ? "is zero" : "is decimal"};
  }
  const auto guid = parse_guid(parse_token(value));
  if (!guid) throw InvalidValue{value};
  if (!*guid) throw InvalidValue{value, "is zero"};
  if (*guid == kSaWellKnownGuid) throw InvalidValue{value, "is the SA's well-known GUID"};
  if (*guid == Guid(UINT64_MAX)) throw InvalidValue{value, "is reserved"};
  vf.policy.guid = *guid;
}

Json print_vf_guid(const VfConfig& vf) {
  for (const auto& [guid_mode, keyword] : kGuidKeywords) {
    if (vf.policy.guid_mode == guid_mode) return keyword;
  }
  return to_string(vf.policy.guid);
}

// Hex without 0x is common, as in ib0.8010, but four decimal digits could be in either base.
Pkey parse_pkey(const Value& value) {
  const std::string token = parse_token(value);
  if (token.size() == 4 && is_decimal(token)) throw InvalidValue{value, "could be hex or decimal"};
  const auto bare_hex = token.size() == 4 ? parse_number("0x" + token) : std::nullopt;
  const Pkey pkey(
      static_cast<uint16_t>(bare_hex ? *bare_hex : parse_integer(value, 0, UINT16_MAX)));
  if (!pkey) throw InvalidValue{value, "has partition number 0"};
  return pkey;
}

void parse_pkeys(const Value& value, VfConfig& vf) {
  vf.policy.pkeys.clear();
  for (const Value& item : parse_list(value, 0, VfPolicy::kMaxPkeys))
    vf.policy.pkeys.push_back(parse_pkey(item));
}

void parse_address_pkey(const Value& value, VfConfig& vf) {
  vf.policy.address_pkey = parse_pkey(value);
}

Json print_address_pkey(const VfConfig& vf) {
  return vf.policy.address_pkey ? Json(to_string(vf.policy.address_pkey)) : Json();
}

// Parses an item of a list of IP addresses, which must not be among `previous_items`.
Gid parse_address(const Value& item, const std::vector<Gid>& previous_items) {
  const std::string text = parse_string(item);
  const auto address = parse_gid(text.substr(0, text.find('/')));
  if (!address || !*address || address->is_multicast() || address == kAnyIpv4)
    throw InvalidValue{item};
  if (text.contains('/')) throw InvalidValue{item, "has a prefix length"};
  if (std::ranges::contains(previous_items, *address)) throw InvalidValue{item, "is listed twice"};
  return *address;
}

void parse_gids(const Value& value, VfConfig& vf) {
  for (const Value& item : parse_list(value, 1, kMaxGids))
    vf.policy.gids.push_back(parse_address(item, vf.policy.gids));
}

// Returns why a peer could not connect to `address` on InfiniBand, or null if it could.
const char* find_address_fault(const Gid& address) {
  if (!is_ipv4(address)) {
    // Such an address needs an interface index as its scope, and a VF has no interface.
    if (address.prefix.value() >> 54 == kDefaultSubnetPrefix >> 54) return "is link-local";
    return address == Gid::make(0, Guid(1)) ? "is a loopback address" : nullptr;
  }
  const uint32_t first_byte = to_ipv4(address) >> 24;
  if (first_byte == 127) return "is a loopback address";
  return first_byte == 0 || first_byte >= 224 ? "is not unicast" : nullptr;
}

void parse_addresses(const Value& value, VfConfig& vf) {
  for (const Value& item : parse_list(value, 0, kMaxAddresses)) {
    const Gid address = parse_address(item, vf.policy.addresses);
    if (const char* const fault = find_address_fault(address)) throw InvalidValue{item, fault};
    vf.policy.addresses.push_back(address);
  }
}

// Returns null for an empty list.
template <auto Member>
Json print_ids(const VfConfig& vf) {
  Json list;
  for (const auto& id : vf.policy.*Member) list += to_string(id);
  return list;
}

// An empty list is a value of its own, which differs from the default on RoCE.
Json print_pkeys(const VfConfig& vf) {
  return vf.policy.pkeys.empty() ? Json::array() : print_ids<&VfPolicy::pkeys>(vf);
}

void parse_pci(const Value& value, VfConfig& vf) {
  const auto address = parse_pci_address(parse_string(value));
  if (!address) throw InvalidValue{value};
  vf.policy.pci = *address;
}

Vlan parse_vlan_id(const Value& value) {
  return Vlan(static_cast<uint16_t>(parse_integer(value, 1, 4094)));
}

void parse_vlan(const Value& value, VfConfig& vf) {
  vf.policy.vlans = {parse_vlan_id(value)};
  vf.policy.vlan_is_imposed = true;
}

Json print_vlan(const VfConfig& vf) {
  return vf.policy.vlan_is_imposed ? Json(vf.policy.vlans.front().value()) : Json();
}

void parse_vlans(const Value& value, VfConfig& vf) {
  vf.policy.vlans.clear();
  for (const Value& item : parse_list(value, 1, kMaxVlans)) {
    const Vlan vlan = is_keyword(item, "untagged") ? Vlan() : parse_vlan_id(item);
    if (std::ranges::count(vf.policy.vlans, vlan) != 0) throw InvalidValue{item, "is listed twice"};
    vf.policy.vlans.push_back(vlan);
  }
}

Json print_vlans(const VfConfig& vf) {
  Json list;
  if (vf.policy.vlan_is_imposed || vf.policy.vlans == VfPolicy().vlans) return list;
  for (const Vlan vlan : vf.policy.vlans) list += vlan ? Json(vlan.value()) : Json("untagged");
  return list;
}

void parse_tos(const Value& value, VfConfig& vf) {
  vf.policy.tos = static_cast<uint8_t>(parse_integer(value, 0, UINT8_MAX));
}

Json print_tos(const VfConfig& vf) { return vf.policy.tos ? Json(*vf.policy.tos) : Json(); }

void parse_classes(const Value& value, VfConfig& vf) {
  vf.policy.classes.reset();
  for (const Value& item : parse_list(value, 0, vf.policy.classes.size())) {
    const auto id = parse_class(parse_token(item));
    if (!id) throw InvalidValue{item};
    if (is_smp_class(*id) || id == UMAD_CLASS_SUBN_ADM || id == UMAD_CLASS_PERF_MGMT) {
      throw InvalidValue{item, "is SMP, SA or PMA, which have separate rules"};
    }
    if (*id > UMAD_CLASS_VENDOR_RANGE2_END) throw InvalidValue{item, "is reserved"};
    vf.policy.classes.set(*id);
  }
}

Json print_classes(const VfConfig& vf) {
  Json list = Json::array();
  for (size_t id = 0; id < vf.policy.classes.size(); ++id) {
    if (vf.policy.classes[id]) list += id == UMAD_CLASS_CM ? "cm" : format_hex(id, 2);
  }
  return list;
}

void parse_device_name(const Value& value, VfConfig& vf) {
  vf.policy.device_name = parse_string(value);
  if (!is_device_name(vf.policy.device_name)) throw InvalidValue{value};
}

template <class Target>
std::string describe_table_keys(const Keys<Target>& keys) {
  std::string lines;
  for (const Key<Target>& key : keys) {
    const Json default_value = key.format.print(Target());
    lines += std::format(
        "# {}\n# Expected: {}\n#{}\n\n", key.help, key.format.expected_form,
        default_value.is_null() ? key.name + " =" : format_toml_entry(key.name, default_value));
  }
  return lines;
}

}  // namespace

const Keys<Config>& get_service_keys() {
  static const Keys<Config> keys{
      {"runtime_dir", "directory of the control socket and the VF sockets",
       bind_field(make_path_format(R"(a directory such as "/run/madtun")"), &Config::runtime_dir)},
      {"state_dir", "directory of the stored VFs and the SA registrations",
       bind_field(make_path_format(R"(a directory such as "/var/lib/madtun")"),
                  &Config::state_dir)},
      {"control_group", "group with full access, like root and the service's user",
       bind_field(make_owner_format(":", "a group's name or number"), &Config::control_group)},
      {"monitor_group", "group that may read status and counters, but not trace or change anything",
       bind_field(make_owner_format(":", "a group's name or number"), &Config::monitor_group)},
      {"cdi_file", "path of a CDI spec for containers, which the service updates",
       bind_field(make_path_format(R"(a file such as "/run/madtun/cdi/madtun.json")"),
                  &Config::cdi_file)},
      {"max_memory_mib",
       "limit on the memory allocated for all guests, divided equally among ports",
       bind_field(make_number_format(16, 1'048'576, "MiB"), &Config::max_memory_mib)},
      {"history_mib",
       "size limit of the history for madtun trace, in runtime_dir; 0 disables trace",
       bind_field(make_number_format(0, 4096, "MiB"), &Config::history_mib)},
      {"port", "the physical ports", make_tables_format("tables such as [port.ib0]")},
      {"vf", "the VFs", make_tables_format("tables such as [vf.blue]")}};
  return keys;
}

const Keys<PortConfig>& get_port_keys() {
  static const Keys<PortConfig> keys{
      {"device", "the adapter; by default, one with the link layer that the VFs require",
       bind_field(
           make_text_format(
               R"(a name such as "mlx5_0", a PCI address such as "0000:03:00.0", or a GUID)"),
           &PortConfig::hardware, &PortName::device)},
      {"number", "the port number on the adapter; requires device",
       bind_field(make_number_format<int>(1, 9, "a port number"), &PortConfig::hardware,
                  &PortName::number)},
      {"own_cm",
       "without madtun-cm-dkms, take CM from the host, so that VFs can connect to other hosts",
       bind_field(make_boolean_format(), &PortConfig::policy, &PortPolicy::own_cm)},
      {"path_cache", "lifetime of a tenant's cached path records",
       ValueFormat<PortConfig>{
           "", R"(seconds from 0 to 3600, or "off")", parse_path_cache,
           [](const PortConfig& port) { return port.policy.path_cache.count(); }}},
      {"busy_poll_us", "time that the service polls after traffic, before it sleeps",
       bind_field(make_number_format<std::chrono::microseconds>(0, 1000, "microseconds"),
                  &PortConfig::busy_poll)},
      {"sa_key_file",
       "file with the key for the service's internal SA requests (OpenSM's sa_key), as one number",
       bind_field(make_text_format("a file"), &PortConfig::sa_key_file)}};
  return keys;
}

// `vf show` prints them in this order.
const Keys<VfConfig>& get_vf_keys() {
  static const Keys<VfConfig> keys{
      {"port", "its [port] table; required if there are several",
       bind_field(make_text_format("the name of a [port] table"), &VfConfig::port)},
      {"guid", "a GUID; auto: generated by madtun; sm: assigned by the SM; shared: the port GUID",
       ValueFormat<VfConfig>{
           "GUID", R"(16 hex digits such as "0x0002c903aa000001", "auto", "sm" or "shared")",
           parse_vf_guid, print_vf_guid}},
      {"pkeys", "its P_Key table, of up to 128 keys; 0x8000 is the bit for full membership",
       ValueFormat<VfConfig>{"KEY,...",
                             "a list of keys from 0x0001 to 0xffff, such as [0x8010, 0x8020]",
                             parse_pkeys, print_pkeys}},
      {"addresses", "on InfiniBand, with rdma_cm: its IP addresses, up to 16",
       ValueFormat<VfConfig>{"ADDRESS,...",
                             R"(a list of unicast IP addresses, such as ["198.51.100.10"])",
                             parse_addresses, print_ids<&VfPolicy::addresses>}},
      {"address_pkey", "the partition of its addresses; by default that of the first of pkeys",
       ValueFormat<VfConfig>{"KEY", "one of its pkeys, such as 0x8010", parse_address_pkey,
                             print_address_pkey}},
      {"gids", "on RoCE, its IP addresses, up to 16",
       ValueFormat<VfConfig>{"ADDRESS,...",
                             R"(a list of unicast IP addresses, such as ["198.51.100.10"])",
                             parse_gids, print_ids<&VfPolicy::gids>}},
      {"vlan", "on RoCE, the VLAN that the host forces",
       ValueFormat<VfConfig>{"VLAN", "a VLAN from 1 to 4094", parse_vlan, print_vlan}},
      {"vlans", "on RoCE, instead of vlan: up to 16 VLANs that the guest selects from",
       ValueFormat<VfConfig>{"VLAN,...", R"(a list of VLANs from 1 to 4094, or "untagged")",
                             parse_vlans, print_vlans}},
      {"pci", "its SR-IOV function, which is configured with its guid or vlan",
       ValueFormat<VfConfig>{"ADDRESS", R"(a PCI address such as "0000:03:00.2")", parse_pci,
                             [](const VfConfig& vf) { return to_json_or_null(vf.policy.pci); }}},
      {"sa", "tenant, or open: a trusted guest gets the physical port's unfiltered SA view",
       bind_policy_field(make_mode_format("tenant", "open"), &VfPolicy::sa_is_open)},
      {"diagnostics", "off, or read: allow SMP and PMA Gets, which expose the whole fabric",
       bind_policy_field(make_mode_format("off", "read"), &VfPolicy::may_diagnose)},
      {"classes", "the management classes besides SA that it may send and serve",
       ValueFormat<VfConfig>{"CLASS,...", R"(a list of classes up to 0x4f, such as ["cm", "0x32"])",
                             parse_classes, print_classes}},
      {"rate", "limit on outbound MADs per second, or unlimited",
       ValueFormat<VfConfig>{"N", R"(MADs per second, from 1 to 10000000, or "unlimited")",
                             parse_rate, print_rate}},
      {"window", "limit on outstanding requests",
       bind_policy_field(make_number_format(1, 1024), &VfPolicy::window)},
      {"max_connections", "limit on concurrent CM connections and handshakes",
       bind_policy_field(make_number_format(0, 1'000'000), &VfPolicy::max_connections)},
      {"max_groups", "limit on multicast memberships",
       bind_policy_field(make_number_format(0, 4096), &VfPolicy::max_groups)},
      {"max_services", "limit on service records",
       bind_policy_field(make_number_format(0, 4096), &VfPolicy::max_services)},
      {"max_subscriptions", "limit on event subscriptions",
       bind_policy_field(make_number_format(0, 4096), &VfPolicy::max_subscriptions)},
      {"verbs", "allow the verbs transport, for a guest that is trusted with uverbs",
       bind_policy_field(make_boolean_format(), &VfPolicy::verbs)},
      {"rdma_cm", "let its programs use librdmacm; they are trusted with uverbs",
       bind_policy_field(make_boolean_format(), &VfPolicy::rdma_cm)},
      {"tos", "on RoCE, its connections' default ToS; by default the port's default_roce_tos",
       ValueFormat<VfConfig>{"TOS", "a ToS byte from 0 to 255, such as 106 for DSCP 26 with ECN",
                             parse_tos, print_tos}},
      {"device_name", "the device name in its guests",
       ValueFormat<VfConfig>{
           "NAME", R"(up to 19 letters, digits, "_", "-" and ".", such as "mlx5_0")",
           parse_device_name, [](const VfConfig& vf) { return vf.policy.device_name; }}},
      {"owner", "owner of its socket: USER, USER:GROUP or :GROUP",
       bind_field(make_owner_format("", R"("user", "user:group" or ":group", by name or number)"),
                  &VfConfig::owner)},
      {"managed_by", "the program that created it; vf export and vf apply --prune skip such a VF",
       bind_field(make_text_format(R"(a name such as "slurm")"), &VfConfig::managed_by)}};
  return keys;
}

bool is_list_key(std::string_view name) {
  const auto key = std::ranges::find(get_vf_keys(), name, &Key<VfConfig>::name);
  return key != get_vf_keys().end() && key->format.value_name.ends_with(",...");
}

Json settings_to_json(const StoredVf& vf) {
  Json json = Json::object();
  for (const auto& [name, text] : vf.settings) {
    json[name] = is_list_key(name) ? Json(split_list(text)) : Json(text);
  }
  return json;
}

std::string describe_keys() {
  return describe_table_keys(get_service_keys()) + "[port.NAME]\n" +
         describe_table_keys(get_port_keys()) + "[vf.NAME]\n" + describe_table_keys(get_vf_keys());
}

}  // namespace madtun
