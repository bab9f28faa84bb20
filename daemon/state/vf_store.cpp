#include "daemon/state/vf_store.hpp"

#include <unistd.h>

#include <cstdio>
#include <stdexcept>
#include <utility>

#include "daemon/runtime/log.hpp"

namespace madtun {
namespace {

constexpr const char* kEffectOfRemoval = "use the service's own copy of the records";

template <class Content>
Content parse_vf_store_file(const std::string& path, const std::string& text,
                            Content (*parse)(const std::string&), const char* effect_of_removal) {
  try {
    return parse(text);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("cannot use " + path + ": " + error.what() +
                             "; restore it, or move it away to " + effect_of_removal);
  }
}

}  // namespace

VfStore::VfStore(std::string directory, DirectoryLock& lock)
    : path_(get_stored_vfs_path(directory)),
      backup_path_(path_ + ".backup"),
      suspended_path_(std::move(directory) + "/suspended.json"),
      lock_(lock) {}

VfRecords VfStore::load() {
  text_ = read_file(path_, kMaxVfsFileSize);
  if (text_) return parse_vf_store_file(path_, *text_, parse_vf_records, kEffectOfRemoval);
  text_ = read_file(backup_path_, kMaxVfsFileSize);
  if (!text_) return {};
  return parse_vf_store_file(backup_path_, *text_, parse_vf_records, "start with no stored VFs");
}

std::set<std::string> VfStore::load_suspended_names() {
  const auto text = read_file(suspended_path_, kMaxVfsFileSize);
  if (!text) return {};
  return parse_vf_store_file(suspended_path_, *text, parse_suspended_names, "resume every VF");
}

std::optional<VfRecords> VfStore::read_external_change() {
  lock_.renew();
  auto text = read_file(path_, kMaxVfsFileSize);
  is_missing_ = !text;
  if (!text || text == text_) return std::nullopt;
  external_text_ = std::move(*text);
  return parse_vf_store_file(path_, external_text_, parse_vf_records, kEffectOfRemoval);
}

void VfStore::require_unchanged() {
  if (!read_external_change()) return;
  throw std::runtime_error(path_ + " was changed by another program; run madtun reload to load it");
}

void VfStore::write(const Config& config) {
  if (!text_ && config.stored.empty() && config.identities.empty()) return;
  std::string text = format_vf_records(config.stored, config.identities);
  lock_.renew();
  try {
    require_unchanged();
  } catch (const std::runtime_error&) {
    write_backup(text);
    throw;
  }
  if (is_missing_ || text != text_) replace_file(path_, text);
  if (is_missing_ && text_) log_warning(path_ + " was missing, and was written again");
  text_ = std::move(text);
  write_backup(*text_);
  std::rename(suspended_path_.c_str(), (suspended_path_ + ".migrated").c_str());
}

// A backup that cannot be updated is deleted, since it could restore a deleted VF.
void VfStore::write_backup(const std::string& text) const {
  try {
    if (read_file(backup_path_, kMaxVfsFileSize) != text) replace_file(backup_path_, text);
  } catch (const std::runtime_error& error) {
    log_warning(error.what());
    unlink(backup_path_.c_str());
  }
}

}  // namespace madtun
