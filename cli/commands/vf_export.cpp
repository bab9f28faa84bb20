#include "cli/command.hpp"
#include "config/text_limits.hpp"
#include "config/toml_file.hpp"
#include "config/value.hpp"
#include "control/tenants.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

// Returns whether the lists could take the export above the item limit of `vf apply`.
bool must_join_lists(const VfExport& vf_export) {
  size_t item_count = 0;
  for (const ExportedVf& vf : vf_export.vfs) {
    for (const Json& value : vf.keys) item_count += 1 + value.size();
  }
  return item_count > kMaxTextItems / 2;
}

Json join_list(const Json& value) {
  if (!value.is_array() || value.empty()) return value;
  std::vector<std::string> items;
  for (const Json& item : value)
    items.push_back(item.is_string() ? item.get<std::string>() : item.dump());
  return join_strings(items, ",");
}

void print_export(const VfExport& vf_export) {
  if (vf_export.vfs.empty()) std::println("[vf]");
  const bool is_joined = must_join_lists(vf_export);
  for (const ExportedVf& vf : vf_export.vfs) {
    std::println("{}{}", &vf == &vf_export.vfs.front() ? "" : "\n", format_toml_vf_header(vf.name));
    for (const auto& [key, value] : vf.keys.items())
      std::println("{}", format_toml_entry(key, is_joined ? join_list(value) : value));
    if (!vf.set_aside) continue;
    std::println("set_aside = true");
    print_warning("vf " + escape_control_characters(vf.name) + " is set aside");
  }
  for (const ExportedIdentity& identity : vf_export.identities) {
    std::println("\n{}", format_toml_vf_header(identity.name, "identity"));
    if (identity.guid) std::println("{}", format_toml_entry("guid", *identity.guid));
    if (identity.suspended) std::println("suspended = true");
    if (identity.owner_ids.empty()) continue;
    std::println("{}\npkeys_crc = {}", format_toml_entry("owner_ids", identity.owner_ids),
                 identity.pkeys_crc);
  }
}

}  // namespace

int run_vf_export(const Invocation& invocation) {
  return invocation.print_reply(VfExportRequest(), print_export);
}

}  // namespace madtun
