#include <fstream>

#include "cli/guest_process.hpp"
#include "cli/table.hpp"
#include "cli/vm_devices.hpp"
#include "config/toml_file.hpp"
#include "os/printable.hpp"

namespace madtun {
namespace {

// Returns an empty string for a key whose effective value does not depend on the fabric.
std::string format_effective_value(const VfStatus& vf, const std::string& key) {
  if (vf.reason == "set_aside") return "";
  if (key == "guid") return format_cell(vf.guid);
  if (key == "pkeys") return format_cell(vf.pkeys);
  if (key == "addresses") return format_cell(vf.addresses);
  if (key == "address_pkey") return format_cell(vf.address_pkey);
  if (key != "gids") return "";
  std::vector<std::string> addresses;
  for (const auto& [gid, vlan] : vf.gids) {
    if (gid) addresses.push_back(to_string(*gid) + (vlan ? " on VLAN " + format_cell(vlan) : ""));
  }
  return format_cell(addresses);
}

// Prints a table for the configuration file, with the state in comments.
void print_as_toml(const VfDetails& vf) {
  std::println("{}", format_toml_vf_header(vf.name));
  for (const auto& [key, value] : vf.asked.items()) {
    const std::string line = format_toml_entry(key, value),
                      effective = format_effective_value(vf, key);
    std::println("{}",
                 effective.empty() ? line : std::format("{:<32}  # in force: {}", line, effective));
  }
  std::println("# state: {}\n# defined in: {}", vf.format_state(), format_cell(vf.defined_in));
  std::println("# in SA: {}\n# in adapter: {}", format_cell(vf.sa_confirmed),
               format_cell(vf.adapter_holds));
  std::println("# socket: {}\n# guests: {}", format_cell(vf.socket), vf.attachments);
  // The names are resolved here, since the service's sandbox hides other users' processes.
  for (const AttachedProcess& process : vf.attached) {
    std::string program;
    std::getline(std::ifstream(std::format("/proc/{}/comm", process.pid)), program);
    const std::string user = escape_control_characters(get_user_name(process.uid));
    std::println("#   pid {}{}, uid {}{}, for {} s", process.pid,
                 program.empty() ? "" : " " + quote_text(program), process.uid,
                 user.empty() ? "" : " (" + user + ")", process.age_seconds);
  }
}

}  // namespace

int run_vf_show(const Invocation& invocation) {
  const bool for_qemu = invocation.has_option("qemu"),
             for_libvirt = invocation.has_option("libvirt");
  if (invocation.has_option("qemu-version") && !for_qemu)
    throw UsageError("--qemu-version needs --qemu");
  if (!for_qemu && !for_libvirt) {
    const VfShowRequest request{.vf = invocation.operands.front(), .even_set_aside = true};
    return invocation.print_reply(request, print_as_toml);
  }
  if ((for_qemu && for_libvirt) || invocation.has_option("json")) {
    throw UsageError("expected only one of --qemu, --libvirt and --json");
  }
  const std::vector<VfDetails> vfs = get_running_vfs(invocation, invocation.operands.front());
  for_qemu ? print_qemu_devices(invocation, vfs) : print_libvirt_devices(vfs);
  return 0;
}

}  // namespace madtun
