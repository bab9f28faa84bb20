// The commands that change the service's configuration.
#include <boost/algorithm/string/replace.hpp>

#include "cli/changes.hpp"
#include "cli/commands/libvirt_hook.hpp"
#include "config/keys.hpp"
#include "control/tenants.hpp"

namespace madtun {
namespace {

std::string to_option_name(const auto& key) { return boost::replace_all_copy(key.name, "_", "-"); }

}  // namespace

std::map<std::string, std::string> get_key_settings(const Invocation& invocation) {
  std::map<std::string, std::string> settings;
  for (const Key<VfConfig>& key : get_vf_keys()) {
    if (invocation.has_option(to_option_name(key)))
      settings[key.name] = invocation.get_text(to_option_name(key));
  }
  return settings;
}

// Returns an option for each key of a [vf] table. The service parses the values, as it does those
// of its file.
std::vector<Option> make_vf_key_options() {
  std::vector<Option> options;
  for (const Key<VfConfig>& key : get_vf_keys()) {
    const Json default_value = key.format.print(VfConfig());
    options.push_back(
        {to_option_name(key), key.format.value_name, key.help, nullptr,
         default_value.is_null() ? "" : join_strings(split_list(default_value.dump()), ",")});
  }
  return options;
}

// A PCI function needs root to set it up and to reset it, so it cannot be leased.
std::vector<Option> make_per_port_key_options() {
  std::vector<Option> options = make_vf_key_options();
  std::erase_if(options, [](const Option& option) { return option.name == "pci"; });
  *std::ranges::find(options, "port", &Option::name) = {
      "port", "NAME,...", "these [port] tables; a key's value may be PORT=VALUE,... for each",
      nullptr, "all"};
  return options;
}

// A VF whose function cannot be set up is deleted again, so that a failed command adds nothing.
int run_vf_add(const Invocation& invocation) {
  const std::string& name = invocation.operands.front();
  const ChangeResult added =
      request_changes(invocation, VfAddRequest{name, get_key_settings(invocation)});
  const auto status = added.functions.get_status();
  if (status) return added.print_report(invocation);
  request_changes(invocation, VfDelRequest{name});
  throw std::runtime_error(status.error() + "; so the VF was not added");
}

int run_vf_set(const Invocation& invocation) {
  const auto settings = get_key_settings(invocation);
  if (settings.empty() && !invocation.has_option("unset"))
    throw UsageError("expected a key to change");
  const std::string unset = boost::replace_all_copy(invocation.get_text("unset"), "-", "_");
  const VfSetRequest request{invocation.operands.front(), settings, unset};
  return request_changes(invocation, request).print_report(invocation);
}

int run_vf_del(const Invocation& invocation) {
  const auto& names = invocation.operands;
  const VfDelRequest request{
      names.front(), {names.begin() + 1, names.end()}, invocation.has_option("if-exists")};
  return request_changes(invocation, request).print_report(invocation);
}

int run_vf_suspend(const Invocation& invocation) {
  const ChangeResult result =
      request_changes(invocation, VfSuspendRequest{invocation.operands.front()});
  copy_suspension_to_domain(invocation);
  return result.print_report(invocation);
}

int run_vf_resume(const Invocation& invocation) {
  const ChangeResult result =
      request_changes(invocation, VfResumeRequest{invocation.operands.front()});
  copy_suspension_to_domain(invocation);
  return result.print_report(invocation);
}

// The service parses the file. It receives the content, since it may lack permission to open it.
int run_vf_apply(const Invocation& invocation) {
  const std::string& path = invocation.operands.front();
  const VfApplyRequest request{path == "-" ? "standard input" : path,
                               invocation.has_option("dry-run"), invocation.has_option("prune")};
  const std::string text = read_input(path, kMaxRequestBody + 1);
  if (text.size() > kMaxRequestBody) {
    throw Failure(Failure::kInvalid, std::format("{} is larger than the limit of {} MiB",
                                                 request.path, kMaxRequestBody >> 20));
  }
  return await_changes(invocation, invocation.start_request(request, text))
      .print_report(invocation, /*with_values=*/true);
}

int run_reload(const Invocation& invocation) {
  const ReloadRequest request{invocation.has_option("dry-run")};
  return request_changes(invocation, request)
      .print_report(invocation, /*with_values=*/request.dry_run);
}

}  // namespace madtun
